"""Turns one live Brevitas layer into stored tensors, and proves that they compute the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...checkpoint.schema import Layer
from ...errors import FormatError
from ...numerics.bounds import compare_relative, transform_bound
from ...numerics.linear import Overrides, StoredLayer
from ...numerics.packing import pack, to_patterns
from ...numerics.samples import sample_input
from ...numerics.specs import ActivationSpec, Scheme, WeightSpec
from ...numerics.tensors import Quantized, count_differences, mismatches
from ...refusals import REFUSALS
from .live_layer import LayerRefusedError, LiveLayer, unknown_quantizer
from .quant_model import QuantModule
from .quantizer_specs import describe_activation, describe_weight, global_scale
from .wrappers import describe_wrappers

T = TypeVar("T")


def _read_weight(live: LiveLayer, weight: Tensor) -> tuple[WeightSpec | None, dict[str, Tensor]]:
    if live.weight_codes is None:
        return None, {"weight": weight}
    rows, columns = weight.shape
    spec = describe_weight(live.proxy("weight"), live.weight_codes)
    tensors = {}
    if spec.group_dim == 0:
        assert spec.group_size
        quantized = live.weight_codes.transposed().in_rows(columns, rows)
        index = torch.arange(rows, dtype=torch.int32, device=weight.device)
        tensors["weight_group"] = index[:, None] // spec.group_size
    else:
        quantized = live.weight_codes.in_rows(rows, columns)
    shape = len(quantized.codes), quantized.shard.group_count(spec.group_size)

    def upright(matrix: Tensor) -> Tensor:
        return matrix.T if spec.group_dim == 0 else matrix

    codes = upright(quantized.codes)
    tensors["weight_packed"] = pack(to_patterns(codes, spec.element), spec.element.bits)
    for name, values in (("scale", quantized.scale), ("zero_point", quantized.zero_point)):
        if values is not None:
            tensors[f"weight_{name}"] = upright(values.to(weight.dtype).expand(shape))
    return spec, tensors


def read_activation(
    proxy: Any, side: str, sample: Quantized | None, group_dim: int = -1
) -> tuple[ActivationSpec | None, dict[str, Tensor]]:
    if sample is None:
        return None, {}
    spec = describe_activation(proxy, side, sample, group_dim)
    if spec.dynamic:
        scale = global_scale(proxy, side, sample.codes.dtype)
        dtype = torch.float32 if spec.float32_scale else sample.codes.dtype
        return spec, {} if scale is None else {f"{side}_scale": scale.to(dtype)}
    if sample.scale.numel() != 1:
        raise unknown_quantizer(f"its static {side} scale is not per tensor")
    values = {f"{side}_scale": sample.scale, f"{side}_zero_point": sample.zero_point}
    return spec, {key: value.reshape(()) for key, value in values.items() if value is not None}


def run_brevitas(live: Callable[[Tensor], T], x: Tensor) -> T:
    """Brevitas builds some layers that it cannot run. Its own message says why."""
    try:
        return live(x)
    except (RuntimeError, AssertionError) as error:
        modules = [frame.f_globals["__name__"] for frame, _ in walk_tb(error.__traceback__)]
        *_, culprit = (name for name in modules if not name.startswith("torch."))
        if culprit.startswith("brevitas_vllm.") or isinstance(error, torch.OutOfMemoryError):
            raise
        raise LayerRefusedError("brevitas-fails", error=error) from error


def _read(live: LiveLayer, x: Tensor) -> StoredLayer:
    transforms, tensors = describe_wrappers(live.quant_module)
    call = run_brevitas(live, x)
    weight, weight_tensors = _read_weight(live, call.weight)
    input_spec, input_tensors = read_activation(live.proxy("input"), "input", call.quantized)
    output_spec, output_tensors = read_activation(
        live.proxy("output"), "output", call.quantized_output
    )
    tensors |= weight_tensors | input_tensors | output_tensors
    if call.bias is not None:
        added = live.quant_module.bias == "added"
        tensors |= {"added_bias": call.bias[:, None]} if added else {"bias": call.bias}
    for what, tensor in {**tensors, "weight": call.weight}.items():
        if not tensor.isfinite().all():
            raise LayerRefusedError("not-finite", what=what)
    low_rank = len(tensors["low_rank_down"]) if "low_rank_down" in tensors else None
    scheme = Scheme(weight, input_spec, output_spec, transforms, low_rank)
    return StoredLayer(scheme, live.quant_module.in_features, tensors)


def _prove(stored: StoredLayer, live: LiveLayer, x: Tensor) -> None:
    theirs = live(x)
    ours = stored(x, Overrides(theirs.transformed, theirs.output))
    differences = {}
    for spec, *transformed in zip(
        stored.scheme.transforms, ours.transformed, theirs.transformed, strict=True
    ):
        near = compare_relative(transformed[0], transformed[1], transform_bound(spec, x.dtype)).ok
        differences[f"values that differ after the {spec}"] = (
            0 if near else mismatches(*transformed)
        )
    for side, pair in (
        ("input", (ours.quantized, theirs.quantized)),
        ("output", (ours.quantized_output, theirs.quantized_output)),
    ):
        differences |= {f"{side} {what}": n for what, n in count_differences(*pair).items()}
    differences["quantized inputs that differ"] = mismatches(ours.x.flatten(), theirs.x.flatten())
    differences["weights that differ"] = mismatches(ours.weight, theirs.weight)
    if ours.bias is not None and theirs.bias is not None and mismatches(ours.bias, theirs.bias):
        raise LayerRefusedError("dynamic-bias")
    for what, count in differences.items():
        if count:
            raise unknown_quantizer(f"the format does not reproduce Brevitas ({what}: {count})")


@contextmanager
def naming_refusals(name: str) -> Iterator[None]:
    try:
        yield
    except LayerRefusedError as error:
        raise error.refusal.error(name, **error.details) from error.__cause__
    except FormatError as error:
        raise REFUSALS["unknown-quantizer"].error(name, detail=error) from None


@torch.no_grad()
def export_layer(
    name: str, quant_module: QuantModule, dtype: torch.dtype
) -> tuple[Layer, StoredLayer]:
    """Runs on the layer's own device. The layer is not changed."""
    weight, columns = quant_module.core.weight, quant_module.in_features
    with naming_refusals(name):
        if weight.dtype != dtype:
            raise LayerRefusedError("mixed-dtypes", dtype=weight.dtype)
        live = LiveLayer(quant_module, quant_module.device)
        x = sample_input(quant_module.kind, len(weight), columns, dtype).to(quant_module.device)
        stored = _read(live, x)
        # A per-tensor scale follows the largest row, so each row is also tried on its own.
        apart = stored.scheme.depends_on_batch
        for batch in (x, *(x.split(1) if apart else x.split(1)[:1])):
            _prove(stored, live, batch)
        bias, kind = quant_module.bias, quant_module.kind
        return Layer(name, stored.scheme, len(weight), columns, bias, kind), stored
