"""Witnesses: small samples of what Brevitas computed at export, which the checkpoint keeps.

With them, our arithmetic can be checked against Brevitas on a machine that does not have it.
"""

import torch
from torch import Tensor

from ..errors import RefusedError
from ..numerics.bounds import compare_relative, transform_bound
from ..numerics.linear import Evaluation, Overrides
from ..numerics.samples import sample_input
from ..numerics.specs import widths
from ..numerics.tensors import mismatches
from .reader import Checkpoint
from .schema import DAMAGED, Layer, Manifest

_WEIGHT_ROWS = 2


def witnessed_layers(manifest: Manifest) -> list[str]:
    """The first layer of each scheme, by name. A converted checkpoint has none."""
    if manifest.origin == "converted":
        return []
    last_wins = sorted(manifest.layers, reverse=True)
    return sorted({manifest.layers[name].scheme: name for name in last_wins}.values())


def witness(x: Tensor, call: Evaluation) -> dict[str, Tensor]:
    tensors: dict[str, Tensor | None] = {"input": x, "weight": call.weight[:_WEIGHT_ROWS]}
    tensors |= {f"stage_{index}": stage for index, stage in enumerate(call.transformed)}
    for side, quantized in (("input", call.quantized), ("output", call.quantized_output)):
        for part in ("codes", "scale", "zero_point") if quantized else ():
            tensors[f"{side}_{part}"] = getattr(quantized, part)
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


@torch.no_grad()
def check_witnesses(checkpoint: Checkpoint) -> None:
    for name in witnessed_layers(checkpoint.manifest):
        if key := _contradiction(checkpoint, checkpoint.layers[name]):
            raise RefusedError(
                f"{name}.witness.{key}: the checkpoint no longer gives what Brevitas computed at "
                "export. It has been altered, or this torch rounds differently; export it again."
            )
