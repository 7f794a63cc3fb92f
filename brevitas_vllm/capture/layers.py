"""Turns one live Brevitas layer into stored tensors, and proves that they compute the same."""

from typing import Any

import torch
from torch import Tensor

from ..errors import RefusedError
from ..format.schema import Layer
from ..lockstep.layers import count_differences
from ..numerics.linear import Evaluation, StoredLinear
from ..numerics.packing import pack, to_patterns
from ..numerics.specs import Scheme, WeightSpec
from ..numerics.tensors import Quantized, mismatches
from .describe import describe_input, describe_weight
from .live import LiveLayer, UnsupportedError, group_size_of, is_enabled, observing
from .probes import probe_rows

_WAY_OUT = "Use one of Brevitas' LLM quantizers, or leave the layer in float."


def _weight_tensors(spec: WeightSpec, weight: Quantized) -> dict[str, Tensor]:
    dtype = weight.codes.dtype
    shape = len(weight.codes), weight.shard.group_count(spec.group_size)
    tensors = {
        "weight_packed": pack(to_patterns(weight.codes, spec.element), spec.element.bits),
        "weight_scale": weight.scale.detach().to(dtype).expand(shape),
    }
    if weight.zero_point is not None:
        tensors["weight_zero_point"] = weight.zero_point.detach().to(dtype).expand(shape)
    return tensors


def _read(live: LiveLayer, x: Tensor) -> StoredLinear:
    layer = live.layer
    if is_enabled(layer.output_quant):
        raise UnsupportedError("it has an output quantizer", "Turn that quantizer off.")
    with observing(layer.weight_quant) as observed:
        result = live(x)
    input_spec = describe_input(layer.input_quant, result.quantized) if result.quantized else None
    weight_spec, tensors = None, {"weight": result.weight}
    if observed:
        weight = observed[0].in_rows(result.weight, group_size_of(layer.weight_quant))
        weight_spec = describe_weight(layer.weight_quant, weight)
        tensors = _weight_tensors(weight_spec, weight)
    if result.bias is not None:
        tensors["bias"] = result.bias
    if input_spec and not input_spec.dynamic and result.quantized:
        if result.quantized.scale.numel() != 1:
            raise UnsupportedError("its static input scale is not per tensor")
        tensors["input_scale"] = result.quantized.scale.reshape(())
        if result.quantized.zero_point is not None:
            tensors["input_zero_point"] = result.quantized.zero_point.reshape(())
    for what, tensor in {**tensors, "weight": result.weight}.items():
        if not tensor.isfinite().all():
            raise UnsupportedError(f"its {what} is not finite", "Quantize it again.")
    return StoredLinear(Scheme(weight_spec, input_spec), x.shape[1], tensors)


def _prove(ours: Evaluation, theirs: Evaluation) -> None:
    differences = count_differences(ours.quantized, theirs.quantized)
    differences["quantized inputs that differ"] = mismatches(ours.x, theirs.x)
    differences["weights that differ"] = mismatches(ours.weight, theirs.weight)
    if ours.bias is not None and theirs.bias is not None:
        differences["biases that change with the input"] = mismatches(ours.bias, theirs.bias)
    for what, count in differences.items():
        if count:
            raise UnsupportedError(
                f"format 1 does not reproduce Brevitas here ({what}: {count})",
                f"{_WAY_OUT} If the model was cast after quantizing, cast it before instead.",
            )


@torch.no_grad()
def capture_layer(name: str, module: Any, dtype: torch.dtype) -> tuple[Layer, StoredLinear]:
    """Runs on the layer's own device. The layer is not changed."""
    rows, columns = module.weight.shape
    try:
        if module.weight.is_meta:
            raise UnsupportedError("its weight is offloaded", "Load the whole model first.")
        if module.weight.dtype != dtype:
            raise UnsupportedError(f"it is in {module.weight.dtype}", "Give the model one dtype.")
        live = LiveLayer(module, module.weight.device)
        probe = probe_rows(columns, dtype).to(module.weight.device)
        stored = _read(live, probe[:1])
        spec = stored.scheme.input
        # One scale for all rows would hide how the small ones are treated.
        for x in (probe, *(probe.split(1) if spec and spec.depends_on_batch else ())):
            _prove(stored(x), live(x))
    except UnsupportedError as error:
        cause, way_out = (*error.args, _WAY_OUT)[:2]
        raise RefusedError(f"{name}: cannot be served exactly, as {cause}. {way_out}") from None
    except ValueError as error:
        raise RefusedError(f"{name}: cannot be stored, as {error}. {_WAY_OUT}") from error
    return Layer(name, stored.scheme, rows, columns, "bias" in stored.tensors), stored
