"""Small samples of what Brevitas computed, stored so that our arithmetic can be held to them."""

import torch
from torch import Tensor

from ..errors import RefusedError
from ..numerics.linear import Evaluation
from ..numerics.tensors import mismatches
from .reader import Checkpoint
from .schema import DAMAGED, Manifest

_WEIGHT_ROWS = 2


def witnessed_layers(manifest: Manifest) -> list[str]:
    """The first layer of each scheme, by name."""
    last_wins = sorted(manifest.layers, reverse=True)
    return sorted({manifest.layers[name].scheme: name for name in last_wins}.values())


def witness(name: str, x: Tensor, result: Evaluation) -> dict[str, Tensor]:
    tensors: dict[str, Tensor | None] = {"input": x, "weight": result.weight[:_WEIGHT_ROWS]}
    if quantized := result.quantized:
        tensors.update(
            codes=quantized.codes, scale=quantized.scale, zero_point=quantized.zero_point
        )
    return {f"{name}.witness.{key}": t.clone() for key, t in tensors.items() if t is not None}


@torch.no_grad()
def check_witnesses(checkpoint: Checkpoint) -> None:
    for name in witnessed_layers(checkpoint.manifest):
        x = checkpoint.extras.read(f"{name}.witness.input")
        if x.shape[1:] != (checkpoint.layers[name].columns,) or x.dtype != checkpoint.dtype:
            raise RefusedError(f"{name}: its witness does not fit the layer. {DAMAGED}")
        for key, ours in witness(name, x, checkpoint.linear(name)(x)).items():
            theirs = checkpoint.extras.read(key)
            if ours.shape != theirs.shape or mismatches(ours, theirs):
                raise RefusedError(
                    f"{key}: the checkpoint no longer gives what Brevitas computed at export. "
                    "Either it has been altered, or this torch rounds differently; export it again."
                )
