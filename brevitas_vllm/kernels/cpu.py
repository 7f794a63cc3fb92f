"""The tuned CPU kernels: what they serve, and how tensors reach their compiled loops."""

from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

from ..numerics.specs import ActivationSpec, Element, IntFormat
from ..numerics.tensors import PackedWeight, Quantized
from .base import Kernel
from .panels import DTYPES, STEP, Job, Narrowing, to_panels
from .threads import run

# Below this many products, waking the other threads takes longer than the work.
_PARALLEL_PRODUCTS = 1 << 17


@cache
def _loops() -> ModuleType:
    # Not at the top: the portable kernel must run where numba is missing.
    from . import loops

    return loops


def _is_int(element: Element, bits: int) -> bool:
    return isinstance(element, IntFormat) and element.bits == bits


def _fits(weight: PackedWeight, bits: int) -> bool:
    return (
        _is_int(weight.spec.element, bits)
        and weight.spec.group_dim == 1
        and weight.packed.is_cpu
        and weight.scale.dtype in DTYPES
        and weight.shard.size % STEP == 0
        and (weight.spec.group_size or STEP) % STEP == 0
        and find_spec("numba") is not None
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


class _Panels(Kernel):
    """Holds integer weights as panels, and runs a loop over them."""

    integer: ClassVar[bool] = False
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        element, shard = weight.spec.element, weight.shard
        assert isinstance(element, IntFormat)
        rows, size = len(weight.packed), weight.spec.group_size or shard.width
        groups = shard.group_count(size)
        self._rows, self._columns = rows, shard.size
        self._groups = (size, groups, shard.start % size)
        self._variant = (element.bits, element.signed, self.integer)

        # The loops check no bounds, so `view` and `expand` hold the tensors to their shapes here.
        # A copy is aligned for wider words, which a slice of another tensor need not be.
        packed = weight.packed.clone(memory_format=torch.contiguous_format)
        packed = packed.view(rows, shard.size * element.bits // 8)
        words = packed.view(torch.int16 if self.integer else torch.int32)
        self.register_buffer("packed", to_panels(words), persistent=False)
        for name, values in (("scale", weight.scale), ("zero_point", weight.zero_point)):
            if values is not None:
                values = to_panels(values.detach().to(weight.scale.dtype).expand(rows, groups))
            self.register_buffer(name, values, persistent=False)
        _loops().matmul(*self._variant)

    def _count_tokens(self, x: Tensor) -> int:
        if x.shape[1:] != (self._columns,) or not x.is_cpu or x.dtype not in DTYPES:
            raise ValueError(
                f"{self.name} takes [tokens, {self._columns}] in float32, bfloat16 or float16 on "
                f"the CPU, not {list(x.shape)} in {x.dtype} on {x.device}"
            )
        return x.shape[0]

    def _multiply(
        self, tokens: int, x: Tensor, terms: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        rows, columns, scale = self._rows, self._columns, self.scale
        out = x.new_empty((tokens, rows), dtype=torch.float32)
        job = Job(
            rows,
            columns,
            *self._groups,
            DTYPES.index(scale.dtype),
            self.packed.data_ptr(),
            scale.data_ptr(),
            _address(self.zero_point),
            tokens,
            x.data_ptr(),
            _address(terms),
            out.data_ptr(),
        )
        threads = torch.get_num_threads() if tokens * rows * columns >= _PARALLEL_PRODUCTS else 1
        run(_loops().matmul(*self._variant), job, threads)
        return out if bias is None else out.add_(bias)


class _WeightOnly(_Panels):
    """Decodes weights in registers, and multiplies in float32."""

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)
        return self._multiply(self._count_tokens(x), _floats(x), None, bias).to(x.dtype)


class CpuW4A16(_WeightOnly):
    name = "cpu_w4a16"

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return input_spec is None and _fits(weight, 4)


class CpuW8A16(_WeightOnly):
    name = "cpu_w8a16"

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return input_spec is None and _fits(weight, 8)


class CpuW8A8(_Panels):
    """Sums the products of codes exactly, then applies zero-points and scales in float64."""

    name = "cpu_w8a8"
    integer = True

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        assert input_spec is not None
        self._code_range = int(input_spec.element.min_value), int(input_spec.element.max_value)
        _loops().narrowing()

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return (
            input_spec is not None
            and _is_int(input_spec.element, 8)
            and input_spec.group_size is None
            and weight.spec.group_size is None
            and _fits(weight, 8)
        )

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Quantized)
        tokens, codes, scale = self._count_tokens(x.codes), _floats(x.codes), _floats(x.scale)
        if scale.numel() not in (1, tokens):
            raise ValueError(f"{self.name} got {scale.numel()} scales for {tokens} tokens")
        zero_point = x.zero_point
        if zero_point is not None:
            # Brevitas subtracts a float32 zero-point from 16-bit codes, and torch rounds it first.
            zero_point = _floats(zero_point.to(x.codes.dtype).expand_as(scale))
        narrowed = codes.new_empty((tokens + 1, self._columns), dtype=torch.int16)
        terms = codes.new_empty((tokens, 3), dtype=torch.float64)
        job = Narrowing(
            tokens,
            self._columns,
            *self._code_range,
            scale.numel() > 1,
            codes.data_ptr(),
            scale.data_ptr(),
            _address(zero_point),
            narrowed.data_ptr(),
            terms.data_ptr(),
        )
        run(_loops().narrowing(), job)
        return self._multiply(tokens, narrowed, terms, bias).to(x.codes.dtype)
