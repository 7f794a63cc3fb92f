"""The kernels of quantized experts, as modular kernels for vLLM's own methods to call."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ...vllm_compat.contracts.reference_methods import (
    EMULATE_AWQ,
    EMULATE_GPTQ,
    INT4_EMULATION,
    TRY_BACKEND,
)
from ..experts import ACTIVATIONS
from ..gaps import lacks
from . import formats

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class ReferenceQuantizedExperts(FusedMoEExpertsModular):
    """In each method, `side` is 0 for the gate and up projections, and 1 for the down one."""

    def _decode(self, codes: Tensor, side: int, expert: int) -> Tensor:
        raise NotImplementedError

    def _quantize(self, x: Tensor, side: int) -> Tensor:
        """`x` has the rows of all experts, which one dynamic scale may cover."""
        return x.float()

    def _scale(self, side: int, expert: int) -> Any:
        return (self.quant_config.w1_scale, self.quant_config.w2_scale)[side][expert]  # type: ignore[index]

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def is_supported_config(*_: Any, **__: Any) -> tuple[bool, str | None]:
        return True, None

    @staticmethod
    def _supports_quant_scheme(*_: Any, **__: Any) -> bool:
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme
    _supports_activation = _supports_parallel_config = _supports_quant_scheme

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> Any:  # noqa: N803
        return (0,), (0,), (M, K)

    def _project(self, x: Tensor, codes: Tensor, side: int, experts: Tensor) -> Tensor:
        """`x` is quantized already, and `experts` has the one for each of its rows."""
        output, bias = x.new_empty(len(x), codes.shape[1]), (self.w1_bias, self.w2_bias)[side]
        for expert in experts.unique().tolist():
            own, weight = experts == expert, self._decode(codes[expert], side, expert)
            output[own] = linear(x[own], weight, None if bias is None else bias[expert].float())
        return output.to(self.moe_config.in_dtype)

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        if activation.value not in ACTIVATIONS:
            raise lacks([f"experts with the activation {activation.value}"])
        local = topk_ids if expert_map is None else expert_map[topk_ids]
        tokens, slots = torch.where(local >= 0)
        experts, total = local[tokens, slots], torch.zeros(output.shape)
        if len(tokens):
            hidden = self._project(self._quantize(hidden_states, 0)[tokens], w1, 0, experts)
            hidden = ACTIVATIONS[activation.value](self.moe_config, hidden)
            result = self._project(self._quantize(hidden, 1), w2, 1, experts).float()
            weights = 1 if apply_router_weight_on_input else topk_weights[tokens, slots, None]
            total.index_add_(0, tokens, result * weights)
        output.copy_(total)


class ReferenceFp8Experts(ReferenceQuantizedExperts):
    def _decode(self, codes: Tensor, side: int, expert: int) -> Tensor:
        scale = self._scale(side, expert)
        if self.block_shape:
            return formats.times_blocks(codes, scale, *self.block_shape)
        weight: Tensor = codes.float() * scale.view(-1, 1)
        return weight

    def _quantize(self, x: Tensor, side: int) -> Tensor:
        if (scale := (self.a1_scale, self.a2_scale)[side]) is not None:
            return formats.to_fp8(x, scale).float() * scale
        if self.block_shape or self.per_act_token_quant:
            return formats.fp8_by_groups(x, (self.block_shape or x.shape)[1])
        return formats.fp8_by_groups(x.reshape(1, -1), x.numel()).view(x.shape)


class ReferenceInt8Experts(ReferenceFp8Experts):
    def __init__(self, *, activation_key: object = None, **configs: Any) -> None:
        """Quark's method passes `activation_key`. The config's scales tell us the same."""
        super().__init__(**configs)

    def _quantize(self, x: Tensor, side: int) -> Tensor:
        return formats.fake_int8(x, (self.a1_scale, self.a2_scale)[side])


class ReferenceWna16Experts(ReferenceQuantizedExperts):
    def _decode(self, codes: Tensor, side: int, expert: int) -> Tensor:
        bits = 4 if self.weight_quant_dtype == "int4" else 8
        zeros = (self.w1_zp, self.w2_zp)[side]
        zero = 1 << (bits - 1) if zeros is None else formats.unpacked(zeros[expert], bits, 0)
        return formats.times_groups(formats.unpacked(codes, bits), self._scale(side, expert), zero)


class ReferenceNvFp4WeightOnlyExperts(ReferenceQuantizedExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For the other formats, vLLM itself refuses, pads or regroups a rank's columns."""
        super().__init__(*args, **kwargs)
        columns = self.moe_config.intermediate_size_per_partition
        formats.require_whole_groups(columns, formats.NVFP4_GROUP)

    def _decode(self, codes: Tensor, side: int, expert: int) -> Tensor:
        global_scales: Any = (self.g1_alphas, self.g2_alphas)[side]
        weight: Tensor = formats.from_fp4(codes, self._scale(side, expert)) * global_scales[expert]
        return weight


class ReferenceNvFp4Experts(ReferenceNvFp4WeightOnlyExperts):
    def _quantize(self, x: Tensor, side: int) -> Tensor:
        global_scale: Any = (self.a1_gscale, self.a2_gscale)[side]
        return formats.fake_nvfp4(x, global_scale)


class ReferenceMxFp4WeightOnlyExperts(ReferenceQuantizedExperts):
    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *arguments: Any) -> tuple[Any, ...]:
        """The last argument is the activations' format, and the others are the tensors to keep."""
        return arguments[:-1]

    def _decode(self, codes: Tensor, side: int, expert: int) -> Tensor:
        return formats.from_fp4(codes, self._scale(side, expert))


class ReferenceMxFp4Experts(ReferenceMxFp4WeightOnlyExperts):
    def _quantize(self, x: Tensor, side: int) -> Tensor:
        return formats.fake_mxfp4(x)


# By the name of vLLM's oracle: the back ends whose plain layouts we take, the class for float
# activations, and that for quantized ones.
_EXPERTS: dict[str, tuple[tuple[str, ...], Any, Any]] = {
    "Fp8": (("TRITON",), None, ReferenceFp8Experts),
    "Int8": (("TRITON",), None, ReferenceInt8Experts),
    "WNA16": (("TRITON", "EMULATION"), ReferenceWna16Experts, None),
    "NvFp4": (("EMULATION",), ReferenceNvFp4WeightOnlyExperts, ReferenceNvFp4Experts),
    "Mxfp4": (("EMULATION",), ReferenceMxFp4WeightOnlyExperts, ReferenceMxFp4Experts),
}


def _try_ours(try_backend: Any, oracle: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
    if oracle.name not in _EXPERTS:
        return try_backend(oracle, backend, *args, **kwargs)
    backends, *classes = _EXPERTS[oracle.name]
    return classes[oracle.activation_key is not None] if backend.name in backends else None, []


def _keep_packed(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """The two results at the end say that the biases stay as they are."""
    return *tensors, None, None


def _repack_awq(*tensors: Tensor) -> tuple[Tensor | None, ...]:
    """AWQ packs each word along the outputs, in an order of its own."""

    def by_output(words: Tensor, dim: int) -> Tensor:
        codes = formats.unpacked(words, 4).unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
        return formats.packed(codes.mT, 4, dim)

    weights, scales, zeros = tensors[:2], tensors[2:4], tensors[4:]
    return _keep_packed(
        *(by_output(each, -1) for each in weights),
        *(each.mT.contiguous() for each in scales),
        *(by_output(each, -2) for each in zeros),
    )


@cache
def install() -> None:
    TRY_BACKEND.wrap(_try_ours)
    INT4_EMULATION.set(ReferenceWna16Experts)
    EMULATE_GPTQ.set(_keep_packed)
    EMULATE_AWQ.set(_repack_awq)
