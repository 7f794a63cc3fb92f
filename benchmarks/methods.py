"""A linear layer of one of vLLM's own methods, on each kernel that its registries have for it."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as selectors
from vllm.platforms import current_platform

from brevitas_vllm.methods.activations import LIBRARY, quantizer_of, rules_for
from brevitas_vllm.methods.departures import followed, neighbours_of, open_to
from brevitas_vllm.numerics.method_bounds import method_bound
from brevitas_vllm.recorder.vllm_methods import kernel_of
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm_conformance.fuzzing import Ranks
from brevitas_vllm_conformance.layer_harness import Shape, as_group, platform
from brevitas_vllm_conformance.method_harness import MethodHarness

from . import machine
from .cases import DEVICE, DTYPE
from .checks import Checked, WrongError, error_share

_MIXED, _INT8 = "_POSSIBLE_KERNELS", "_POSSIBLE_INT8_KERNELS"
_FP8, _FP8_BLOCK = "_POSSIBLE_FP8_KERNELS", "_POSSIBLE_FP8_BLOCK_KERNELS"
# For the suite's formats, the registry that vLLM chooses from. It has no public way to list one.
# The suite's other formats differ from one of these only in how they are stored.
REGISTRIES = {
    **dict.fromkeys(("ct_w4a16", "ct_w8a16", "gptq", "awq"), _MIXED),
    "ct_w8a8": _INT8,
    **dict.fromkeys(("ct_fp8", "ct_fp8_dynamic"), _FP8),
    "ct_fp8_block": _FP8_BLOCK,
    "ct_nvfp4": "_POSSIBLE_NVFP4_KERNELS",
    "ct_mxfp4": "_POSSIBLE_MXFP4_KERNELS",
}
# The usual size for groups of integers. Some kernels take no smaller one.
_GROUP = 128
# The name in the table where vLLM finds no kernel at all.
NONE = "none"


@contextmanager
def _only(kernels: Mapping[str, Sequence[type]]) -> Iterator[None]:
    """For a while, these registries have just these kernels for this platform."""
    own = {name: {current_platform._enum: list(each)} for name, each in kernels.items()}
    with replaced_attributes(selectors, **own):
        yield


def _registered() -> dict[str, list[type]]:
    names = REGISTRIES.values()
    return {name: list(getattr(selectors, name).get(current_platform._enum, ())) for name in names}


@cache
def _offered() -> dict[str, list[type]]:
    if platform().name != "ReferencePlatform":
        return _registered()
    from brevitas_vllm.reference_platform.methods.linear import install

    # That platform registers its kernels only for another method's model. If they stayed, the
    # plugin would time them for the Brevitas layers of the other benchmarks.
    with _only(_registered()):
        install()
        return _registered()


class MethodLayer:
    """One random weight, which vLLM's own loader gives to one kernel after another."""

    def __init__(self, scheme: str, rows: int, columns: int) -> None:
        self._registry = REGISTRIES[scheme]
        self._harness = MethodHarness(scheme, Shape("column", 1, columns, (rows,)), 0, _GROUP)
        self._weights: dict[str | None, Tensor] = {}
        self._served: dict[str, Any] = {}

    @contextmanager
    def _as_in_an_engine(self) -> Iterator[None]:
        # An engine compiles the quantizer before a kernel. Here its own operator stands in.
        with as_group(Ranks(1)), torch.compiler.set_stance("force_eager"):
            compilation = get_current_vllm_config().compilation_config
            with replaced_attributes(compilation, custom_ops=["all"]):
                yield

    def load(self, kernel: str | None = None) -> nn.Module:
        """Without a `kernel`, vLLM chooses."""
        kinds = [x for x in _offered()[self._registry] if kernel in (None, x.__name__)]
        with _only(_offered() | {self._registry: kinds}), self._as_in_an_engine():
            with self._harness, DEVICE:
                self._harness.load(random.Random(0))
            (layer,) = self._harness.layers
        if kernel not in (None, kernel_of(layer)):
            raise LookupError(f"vLLM takes {kernel_of(layer)}, even if only this is registered")
        return layer

    @cached_property
    def chosen(self) -> str:
        try:
            return kernel_of(self.load()) or NONE
        except Exception:  # The row of `NONE` loads it again, and reports the error.
            return NONE

    def kernels(self) -> list[str]:
        """A method may also have code of its own, which is in no registry."""
        return list(dict.fromkeys([self.chosen, *(x.__name__ for x in _offered()[self._registry])]))

    def _fits(self, output: Tensor, x: Tensor, rows: Tensor) -> Iterator[tuple[str | None, dict]]:
        """The output's distances from the library's, and then from that of each departure.

        As in `verify`, the kernel may have any known rule for its dynamic scales.
        """
        (stored,) = self._harness.stored_layers()
        neighbours = neighbours_of([stored])[stored.name]
        for departure in None, *open_to(stored, neighbours):
            layer, by_rule = followed(stored, neighbours, [departure]), []
            if departure not in self._weights:
                self._weights[departure] = layer.dequantize(DEVICE)[rows]
            weight = self._weights[departure]
            for rule in rules_for(layer.inputs) or [LIBRARY]:
                values, flips = quantizer_of(layer, rows.new_zeros(len(x)), rule)(x.float())
                operands = values.to(DTYPE), flips, weight.to(DTYPE)
                bound = method_bound(*operands, None, 1, all_reduced=False)
                by_rule.append(bound.compare(output, linear(values, weight)))
            yield departure, min(by_rule, key=lambda own: max(x.share for x in own.values()))

    def _error_share(self, output: Tensor, x: Tensor, rows: Tensor) -> tuple[float, str | None]:
        errors = []
        for departure, distances in self._fits(output, x, rows):
            try:
                return error_share(distances.items()), departure
            except WrongError as error:
                errors.append(error)
        raise errors[0]

    def checked(self, kernel: str, rows: Tensor, x: Tensor) -> Checked:
        """Only the outputs `rows` are checked."""
        if kernel not in self._served:
            self._served.clear()
            wanted = None if kernel == self.chosen else kernel
            self._served[kernel] = machine.out_of_cache(lambda: self.load(wanted))[0]
        layer = self._served[kernel]
        share, departure = self._error_share(layer(x)[0][:, rows], x, rows)
        # A kernel that widens the weight at load gets no credit for the bytes that this adds.
        size = sum(tensor.nbytes for tensor in self._harness.tensors.values())
        return Checked(lambda: layer(x), share, size, departure)
