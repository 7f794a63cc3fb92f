"""torch's and vLLM's quantized matmuls, behind our interface, to be timed beside our kernels."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from torch import Tensor

from brevitas_vllm.kernels.base import Kernel, values_of
from brevitas_vllm.kernels.byte_codes import E4M3, multiplies_bytes
from brevitas_vllm.kernels.choice import ENTRY_POINTS
from brevitas_vllm.numerics.packing import unpack
from brevitas_vllm.numerics.specs import IntFormat
from brevitas_vllm.utils.patching import replaced_attributes


class _Peer(Kernel):
    def __init__(self, weight, input_spec):
        super().__init__(weight, input_spec)
        self.spec = weight.spec
        for name, tensor in zip(("codes", "scale"), self.lay_out(weight), strict=True):
            self.register_buffer(name, tensor.contiguous())

    def lay_out(self, weight) -> tuple[Tensor, Tensor]:
        narrow = torch.float8_e4m3fn if weight.spec.element == E4M3 else torch.int8
        return weight.packed.view(narrow), weight.scale[:, 0]


class Int8Pack(_Peer):
    name = "torch_int8pack"

    @staticmethod
    def supports(weight, input_spec):
        return weight.packed.is_cpu and weight.spec.element == IntFormat(8)

    def forward(self, x, bias):
        return torch._weight_int8pack_mm(values_of(x), self.codes, self.scale)


class IntMm(_Peer):
    name = "torch_int_mm"
    takes_codes = True

    @staticmethod
    def supports(weight, input_spec):
        # Without VNNI, it is dozens of times slower than float.
        native = weight.packed.is_cuda or torch.cpu._is_vnni_supported()
        return (
            native and weight.spec.element == IntFormat(8) and multiplies_bytes(weight, input_spec)
        )

    def forward(self, x, bias):
        codes = x.codes.to(torch.int8)
        if codes.is_cuda:  # on CUDA, `_int_mm` needs more than 16 tokens
            codes = torch.nn.functional.pad(codes, (0, 0, 0, max(32 - len(codes), 0)))
        sums = torch._int_mm(codes, self.codes.T)[: len(x.codes)]
        return (sums * x.scale.float() * self.scale).to(self.scale.dtype)


class ScaledMm(_Peer):
    name = "torch_scaled_mm"
    takes_codes = True

    @staticmethod
    def supports(weight, input_spec):
        has_fp8 = weight.packed.is_cuda and torch.cuda.get_device_capability() >= (9, 0)
        return has_fp8 and not torch.version.hip and weight.spec.element == E4M3

    def forward(self, x, bias):
        scales = x.scale.float(), self.scale.float()[None]
        codes = x.codes.to(self.codes.dtype)
        return torch._scaled_mm(codes, self.codes.T, *scales, out_dtype=self.scale.dtype)


class Int4Pack(_Peer):
    name = "torch_int4pack"

    @staticmethod
    def supports(weight, input_spec):
        return weight.spec.element == IntFormat(4, signed=False) and input_spec is None

    def lay_out(self, weight):
        codes = unpack(weight.packed, 4, weight.shard.size)
        if codes.is_cuda:
            codes = torch._convert_weight_to_int4pack(
                (codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 8
            )
        else:
            codes = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        # Its weights are (code - 8) * scale + offset.
        pairs = torch.stack([weight.scale, (8 - weight.zero_point) * weight.scale], dim=2)
        return codes, pairs.transpose(0, 1)

    def forward(self, x, bias):
        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return product(x, self.codes, self.spec.group_size, self.scale)


PEERS = Int8Pack, IntMm, ScaledMm, Int4Pack


def prepare_vllm() -> None:
    """Readies vLLM for an engine in this process."""
    from brevitas_vllm.engines import LOCAL_ONLY
    from brevitas_vllm.engines.engine_server import find_platform

    os.environ.update({**LOCAL_ONLY, **os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    find_platform()
    import_module("vllm.model_executor")


@cache
def prepare_any_vllm() -> bool:
    """Whether there is a vLLM. Only once it is ready do its kernels appear among the plugin's."""
    if found := bool(find_spec("vllm")):
        prepare_vllm()
        # An engine would do this, and a vendor's plugin may register its kernels then.
        import_module("vllm.plugins").load_general_plugins()
    return found


@cache
def is_registered(kernel: type[Kernel]) -> bool:
    return any(entry.load() is kernel for entry in entry_points(group=ENTRY_POINTS))


def outside_an_engine() -> AbstractContextManager[object]:
    """vLLM's parameters ask for their rank, also where no engine has made a process group."""
    if "vllm.model_executor" not in sys.modules:
        return nullcontext()
    from vllm.distributed import parallel_state

    return replaced_attributes(parallel_state, _TP=SimpleNamespace(world_size=1, rank_in_group=0))
