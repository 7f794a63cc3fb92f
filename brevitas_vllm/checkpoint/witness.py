"""Witnesses: small samples of what Brevitas computed at export, which the checkpoint keeps.

With them, our arithmetic can be checked against Brevitas on a machine that does not have it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import RefusedError
from ..numerics.activations import quantize
from ..numerics.bounds import compare_relative, transform_bound
from ..numerics.linear import Evaluation, Overrides
from ..numerics.samples import sample_input
from ..numerics.specs import Scheme, widths
from ..numerics.tensors import Quantized, differing, mismatches
from .reader import Checkpoint
from .schema import DAMAGED, Layer, Manifest

_WEIGHT_ROWS = 2


def witnessed_layers(manifest: Manifest) -> list[str]:
    """The first layer of each scheme, by name. A converted checkpoint has none."""
    if manifest.origin == "converted":
        return []
    last_wins = sorted(manifest.layers, reverse=True)
    return sorted({manifest.layers[name].scheme: name for name in last_wins}.values())


def witnessed_operands(manifest: Manifest) -> list[Layer]:
    """The first operand of attention with each quantizer, by name."""
    operands = (x for layer in manifest.attention_layers.values() for x in layer.operands.values())
    last_wins = sorted(operands, key=lambda layer: layer.name, reverse=True)
    return list({x.scheme.input: x for x in last_wins if x.scheme.input}.values())


def _parts(side: str, quantized: Quantized | None) -> dict[str, Tensor]:
    parts = ("codes", "scale", "zero_point") if quantized else ()
    found = {f"{side}_{part}": getattr(quantized, part) for part in parts}
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def operand_witness(x: Tensor, quantized: Quantized) -> dict[str, Tensor]:
    return {"input": x, **_parts("input", quantized)}


def witness(x: Tensor, call: Evaluation) -> dict[str, Tensor]:
    tensors: dict[str, Tensor | None] = {"input": x, "weight": call.weight[:_WEIGHT_ROWS]}
    tensors |= {f"stage_{index}": stage for index, stage in enumerate(call.transformed)}
    tensors |= _parts("input", call.quantized) | _parts("output", call.quantized_output)
    if call.quantized_output:
        tensors["output"] = call.output
    return {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}


def _inputs_fit(layer: Layer, x: Tensor, overrides: Overrides, dtype: torch.dtype) -> bool:
    usual = sample_input(layer.kind, layer.out_features, layer.in_features, dtype)
    if x.ndim != 2 or (x.shape[1], x.dtype) != (usual.shape[1], usual.dtype) or not len(x):
        return False
    if layer.kind == "embedding":
        return bool(((x >= 0) & (x < layer.out_features)).all())
    needed = [*widths(layer.in_features, layer.scheme.transforms)[1:], layer.out_features]
    stored = zip([*overrides.transformed, overrides.output], needed, strict=True)
    return all(t is None or (t.shape, t.dtype) == ((len(x), n), dtype) for t, n in stored)


def _contradiction(checkpoint: Checkpoint, layer: Layer) -> str | None:
    """The first of the layer's witnesses that our arithmetic does not reproduce."""

    def read(key: str) -> Tensor:
        return checkpoint.extras.read(f"{layer.name}.witness.{key}")

    transforms = {f"stage_{index}": spec for index, spec in enumerate(layer.scheme.transforms)}
    overrides = Overrides(
        [read(key) for key in transforms], read("output") if layer.scheme.output else None
    )
    x = read("input")
    if not _inputs_fit(layer, x, overrides, checkpoint.dtype):
        raise RefusedError(f"{layer.name}: its witness does not fit the layer. {DAMAGED}")
    ours = witness(x, checkpoint.load(layer.name)(x, overrides))
    # The output is only there as the output quantizer's input. Machines may sum it differently.
    ours.pop("output", None)
    for key, tensor in ours.items():
        theirs = read(key)
        if tensor.shape != theirs.shape:
            return key
        bound = transform_bound(transforms[key], x.dtype) if key in transforms else None
        if mismatches(tensor, theirs) and not (
            bound and compare_relative(tensor, theirs, bound).ok
        ):
            return key
    return None


def _operand_contradiction(checkpoint: Checkpoint, layer: Layer) -> str | None:
    x, static = checkpoint.extras.read(f"{layer.name}.witness.input"), checkpoint.read_extras(layer)
    if not _inputs_fit(replace(layer, scheme=Scheme()), x, Overrides(), checkpoint.dtype):
        raise RefusedError(f"{layer.name}: its witness does not fit the layer. {DAMAGED}")
    assert layer.scheme.input
    ours = quantize(
        x, layer.scheme.input, static.get("input_scale"), static.get("input_zero_point")
    )
    for key, tensor in _parts("input", ours).items():
        if differing(tensor, checkpoint.extras.read(f"{layer.name}.witness.{key}")):
            return key
    return None


@torch.no_grad()
def check_witnesses(checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    checks = [(_contradiction, checkpoint.layers[name]) for name in witnessed_layers(manifest)]
    checks += [(_operand_contradiction, layer) for layer in witnessed_operands(manifest)]
    for contradiction, layer in checks:
        if key := contradiction(checkpoint, layer):
            raise RefusedError(
                f"{layer.name}.witness.{key}: the checkpoint no longer gives what Brevitas "
                "computed at export. It has been altered, or this torch rounds differently; export "
                "it again."
            )
