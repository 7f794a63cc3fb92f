"""Checks a fused activation quantizer against the forward of a real Brevitas quantizer.

The fused quantizers build their lookup tables with `numerics.activations`, so that module cannot
be their oracle. Nor can our exporter's view of a Brevitas layer, since it imports transformers.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from brevitas_vllm.kernels.quantizers import PortableQuantizer
from brevitas_vllm.numerics.samples import sample_rows
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import (
    ActivationSpec,
    FloatFormat,
    IntFormat,
    ScaleQuantizer,
    ScaleRule,
)
from brevitas_vllm.quantization.presets import DEFAULTS, FORMATS
from tests.support.kernels.layers import (
    A8,
    E4M3,
    E4M3_SCALES,
    LOG2_GUARD,
    MXFP4,
    NVFP4,
    STATIC,
    UA8,
)


@dataclass(frozen=True)
class QuantizerCase:
    """One quantizer, both as our spec and as arguments for Brevitas' `generate_quantizers`."""

    spec: ActivationSpec
    settings: dict[str, Any]
    in_features: int
    ranks: int = 1
    # Where the spec quantizes its scales, this over the largest code is their global scale.
    scale_range: float | None = None


_A8, _MXFP4 = FORMATS["w8a8"], FORMATS["mxfp4"]
_UA8 = _A8 | {"input_quant_type": "asym"}
_PER_TENSOR, _PER_GROUP = ({"input_quant_granularity": g} for g in ("per_tensor", "per_group"))
_STATIC = _PER_TENSOR | {"input_scale_type": "static"}
# A static quantizer gets all 65,536 values of the dtype, as 8 tokens of this width.
_EVERY_VALUE = 1 << 13

_NVFP4 = _PER_GROUP | {"input_quant_format": "float_ocp_e2m1", "input_bit_width": 4}
_NVFP4 |= {"input_group_size": 16}
_INT8_STATISTICS = ScaleQuantizer(IntFormat(8), before_division=True)


def _with_scales(spec: ActivationSpec, quantizer: ScaleQuantizer, **rule: Any) -> ActivationSpec:
    return replace(spec, dynamic=replace(spec.dynamic, quantizer=quantizer, **rule))


QUANTIZER_CASES = {
    "int8": QuantizerCase(A8, _A8, 3000),
    "int8-two-ranks": QuantizerCase(A8, _A8, 384, ranks=2),
    "int8-per-tensor": QuantizerCase(replace(A8, granularity="tensor"), _A8 | _PER_TENSOR, 70),
    "per-tensor-zero-point-two-ranks": QuantizerCase(
        replace(UA8, granularity="tensor"), _UA8 | _PER_TENSOR, 96, ranks=2
    ),
    "fp8": QuantizerCase(
        ActivationSpec(
            E4M3, "token", None, ScaleRule("absmax", 448.0, 1e-4), log2_guard=LOG2_GUARD
        ),
        FORMATS["fp8"],
        192,
    ),
    "mxfp4": QuantizerCase(MXFP4, _MXFP4, 4000),
    "mxfp4-cut-groups": QuantizerCase(MXFP4, _MXFP4, 240, ranks=3),
    "mxfp4-whole-groups": QuantizerCase(MXFP4, _MXFP4, 128, ranks=2),
    "nvfp4": QuantizerCase(
        NVFP4, _NVFP4 | {"scaling_min_val": 6 * 2.0**-15}, 200, scale_range=448 * 2.0**-6
    ),
    "e4m3-scales-cut-groups": QuantizerCase(
        _with_scales(NVFP4, E4M3_SCALES, minimum=1e-4), _NVFP4, 120, ranks=3, scale_range=3.3
    ),
    "int8-scales-zero-points": QuantizerCase(
        _with_scales(UA8, _INT8_STATISTICS), _UA8, 96, ranks=2, scale_range=23.0
    ),
    "int8-scales-per-tensor": QuantizerCase(
        _with_scales(replace(A8, granularity="tensor"), _INT8_STATISTICS),
        _A8 | _PER_TENSOR,
        70,
        scale_range=23.0,
    ),
    "odd-groups": QuantizerCase(
        replace(A8, granularity="group", group_size=50),
        _A8 | _PER_GROUP | {"input_group_size": 50},
        192,
    ),
    "zero-points": QuantizerCase(UA8, _UA8, 192),
    "grouped-zero-points": QuantizerCase(
        replace(UA8, granularity="group", group_size=32), _UA8 | _PER_GROUP, 100, ranks=2
    ),
    "signed-dpu": QuantizerCase(
        ActivationSpec(
            IntFormat(4), "token", None, ScaleRule("signed_absmax", 8.0, 1e-4), rounding="dpu"
        ),
        {
            "input_bit_width": 4,
            "input_scale_precision": "signed_float_scale",
            "input_kwargs": {"float_to_int_impl_type": "dpu"},
        },
        64,
    ),
    "static": QuantizerCase(STATIC, _A8 | _STATIC, _EVERY_VALUE),
    "static-zero-point": QuantizerCase(
        replace(UA8, granularity="tensor", dynamic=None), _UA8 | _STATIC, _EVERY_VALUE
    ),
    "static-e2m5": QuantizerCase(
        ActivationSpec(FloatFormat(2, 5, 1, 7.875), "tensor", log2_guard=LOG2_GUARD),
        _A8 | _STATIC | {"input_quant_format": "float_e2m5"},
        _EVERY_VALUE,
    ),
}


def _with_quantized_scales(injector: Any, case: QuantizerCase) -> Any:
    from brevitas.core.restrict_val import FloatRestrictValue, QuantRestrictValue
    from brevitas.quant import Int8ActPerTensorFloat
    from brevitas.quant.float_quant_ocp import Fp8e4m3OCPActPerTensorFloat

    own = case.spec.scale_quantizer
    kind = Int8ActPerTensorFloat if own.element.kind == "int" else Fp8e4m3OCPActPerTensorFloat
    core = kind.let(scaling_impl_type="const", scaling_init=case.scale_range).tensor_quant
    place = "restrict_scaling_impl" if own.before_division else "restrict_scale_threshold_impl"
    restrictions = {place: QuantRestrictValue(core, (), None)}
    return injector.let(restrict_threshold_impl=FloatRestrictValue, **restrictions)


def _global_scale(case: QuantizerCase, like: Tensor) -> Tensor:
    element = case.spec.scale_quantizer.element
    return like.new_tensor(case.scale_range) / like.new_tensor(-element.min_value)


@cache
def _brevitas_quantizer(name: str, dtype: torch.dtype) -> Any:
    # Imported here, because several subprocesses import this module and have no use for Brevitas.
    from brevitas.nn import QuantLinear
    from brevitas_examples.common.generative.quantize import generate_quantizers

    case = QUANTIZER_CASES[name]
    injector = generate_quantizers(**DEFAULTS | case.settings)["linear_input_quant"]
    injector = _with_quantized_scales(injector, case) if case.scale_range else injector
    layer = QuantLinear(case.in_features, 1, weight_quant=None, input_quant=injector, dtype=dtype)
    proxy = layer.to(dtype).input_quant
    if not case.spec.dynamic:
        # This range calibrates to a scale that is no power of two, and to a fractional zero-point.
        proxy.train()(torch.linspace(-3.7, 5.7, case.in_features).to(dtype)[None, None])
    return proxy.eval()


def _brevitas_forward(proxy: Any, x: Tensor, spec: ActivationSpec) -> dict[str, Tensor]:
    """Brevitas' codes and values for whole rows, and its scales and zero-points for each group."""
    core, is_float = proxy.fused_activation_quant_proxy.tensor_quant, spec.element.kind == "float"
    # Brevitas returns only fake-quantized values. The codes are what its last clamp returned.
    clamp, clamped = core.float_clamp_impl if is_float else core.int_quant.tensor_clamp_impl, []
    with clamp.register_forward_hook(lambda _module, _args, output: clamped.append(output)):
        result = proxy(x[None])
    codes = clamped[-1][0] if is_float else clamped[-1]
    tensors = {"codes": codes.reshape(len(x), -1)[:, : x.shape[1]], "values": result.value[0]}
    for key in ("scale", "zero_point") if spec.zero_point else ("scale",):
        # A grouped result expands `scale` over the columns, and keeps one per group in `scale_`.
        tensor = getattr(result, f"{key}_" if spec.group_size else key)
        tensors[key] = tensor.reshape(1 if spec.granularity == "tensor" else len(x), -1)
    return tensors


class _GatherPendingError(Exception):
    """Stops a rank at its gather, until every rank has sent its part."""


def _run_ranks(run_rank, ranks: int) -> list[Any]:
    """Call `run_rank(rank, gather)` for each rank, with a gather of what they all send."""
    sent, results = {}, {}

    def gather(rank: int, summary: Tensor) -> Tensor:
        sent[rank] = summary.clone()
        if len(sent) < ranks:
            raise _GatherPendingError
        return torch.cat([sent[sender] for sender in range(ranks)], dim=1)

    for rank in 2 * [*range(ranks)]:
        if rank not in results:
            with suppress(_GatherPendingError):
                results[rank] = run_rank(rank, partial(gather, rank))
    return [results[rank] for rank in range(ranks)]


def _inputs(case: QuantizerCase, dtype: torch.dtype) -> list[Tensor]:
    """A batch, one token, no token, and a batch that is not contiguous."""
    every_value = torch.arange(1 << 16).short().view(dtype)
    if case.spec.dynamic:
        random = every_value[torch.randint(1 << 16, (4, case.in_features))]
        probes = sample_rows(case.in_features, dtype).to(random.device)
        x = torch.cat([probes, random.nan_to_num(), random[:1]])
    else:
        x = every_value.view(-1, case.in_features)
    return [x, x[:1], x[:0], x[:12].T.contiguous().T]


def _assert_equal(actual: Tensor, expected: Tensor, label: str) -> None:
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    assert not differs.any(), f"{label}: {actual[differs]}, but Brevitas has {expected[differs]}"


def _check_batch(
    kind, case: QuantizerCase, x: Tensor, brevitas, with_values: bool, portable_rank=None
) -> None:
    spec, width = case.spec, case.in_features
    # As in a checkpoint, a static scale and zero-point are scalars.
    stored = {} if spec.dynamic else {key: tensor.squeeze() for key, tensor in brevitas.items()}
    stored |= {"scale": _global_scale(case, x)} if case.scale_range else {}
    edges = [width * rank // case.ranks for rank in range(case.ranks + 1)]

    def run_rank(rank, gather):
        own = kind if rank != portable_rank else PortableQuantizer
        quantizer = own(spec, Shard(width, rank, case.ranks), gather)
        quantizer.with_values = with_values
        columns = x[:, edges[rank] : edges[rank + 1]]
        return quantizer(columns, stored.get("scale"), stored.get("zero_point"))

    for rank, result in enumerate(_run_ranks(run_rank, case.ranks)):
        start, stop, group_size = edges[rank], edges[rank + 1], spec.group_size or width
        columns, groups = slice(start, stop), slice(start // group_size, -(-stop // group_size))
        expected = {
            key: tensor[:, columns if key in ("codes", "values") else groups]
            for key, tensor in brevitas.items()
        }
        if result.codes.dtype == torch.int8:
            # No integer stands for NaN, so its byte is 0. A dynamic scale still carries the NaN,
            # unless it is quantized and has saturated.
            is_nan, code = expected["codes"].isnan(), 128 * (spec.element.max_value > 127)
            expected["codes"] = expected["codes"].masked_fill(is_nan, code)
            if spec.stores_scale:
                value = (code - expected.get("zero_point", 0)) * expected["scale"]
                expected["values"] = expected["values"].where(~is_nan, value)
        actual = {**vars(result.widened()), "values": result.dequantize()}
        assert (result.zero_point is not None) == ("zero_point" in expected)
        for key, tensor in expected.items():
            _assert_equal(actual[key], tensor, f"{key} of {len(x)} tokens on rank {rank}")


@torch.no_grad()
def check_quantizer(kind, name: str, dtype: torch.dtype) -> None:
    """Every rank must get exactly its part of what Brevitas computes from the whole rows."""
    case, proxy = QUANTIZER_CASES[name], _brevitas_quantizer(name, dtype)
    for x in _inputs(case, dtype):
        # Brevitas cannot take an empty batch, so it gets one token, which is then dropped.
        brevitas = _brevitas_forward(proxy, x if len(x) else x.new_ones(1, x.shape[1]), case.spec)
        for key in brevitas if case.spec.dynamic else ("codes", "values"):
            brevitas[key] = brevitas[key][: len(x)]
        for with_values in (True, False):
            _check_batch(kind, case, x, brevitas, with_values)
        if case.ranks > 1:
            # A rank may have fallen back alone, for instance for lack of memory.
            _check_batch(kind, case, x, brevitas, True, portable_rank=0)
