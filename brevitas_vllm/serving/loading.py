"""Receives a linear layer's tensors from vLLM's loader, and keeps this rank's part of each.

vLLM's loaders assume that the members of a fused layer have one format, and cannot cut a group
or a byte. So they are given a column of row numbers to shard, and the rows they pick are copied
here. That leaves fusion, replicated KV heads and each subclass's own layout to vLLM.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RefusedError
from ..format.reader import check_values
from ..format.schema import DAMAGED, Layer
from ..numerics.packing import slice_packed
from ..sharding import Shard


@dataclass
class Member:
    """This rank's part of one layer of the checkpoint."""

    layer: Layer
    outputs: slice  # its place among the engine layer's outputs
    tensors: dict[str, Tensor]
    rows: dict[str, Tensor]  # for each tensor, the checkpoint row that each row holds, or -1
    extras: dict[str, Tensor] = field(default_factory=dict)


def _own_columns(layer: Layer, suffix: str, whole: Tensor, shard: Shard) -> Tensor:
    spec = layer.scheme.weight
    if spec is None:
        return whole[:, shard.columns]
    if suffix == "weight_packed":
        return slice_packed(whole, spec.element.bits, shard.start, shard.stop)
    return whole[:, shard.groups(spec.group_size)]


def _output_slices(prefix: str, layers: list[Layer], partitions: list[int]) -> list[slice]:
    if len(layers) not in (1, len(partitions)):
        raise RefusedError(
            f"{prefix}: vLLM splits this layer in {len(partitions)}, but the checkpoint in "
            f"{len(layers)}. Leave {', '.join(layer.name for layer in layers)} in float."
        )
    sizes = partitions if len(layers) > 1 else [sum(partitions)]
    return [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]


class Receiver:
    def __init__(
        self,
        prefix: str,
        layers: list[Layer],
        partitions: list[int],
        shard: Shard,
        dtypes: tuple[torch.dtype, torch.dtype],
        loader: Callable[..., None],
    ) -> None:
        """`dtypes` are the checkpoint's and the engine's. `loader` is the vLLM layer's own."""
        self._prefix, self._shard, self._loader = prefix, shard, loader
        self._outputs = sum(partitions)
        self._stored_dtype, serving_dtype = dtypes
        self._members: list[Member] | None = []
        for layer, outputs in zip(layers, _output_slices(prefix, layers, partitions), strict=True):
            height, widths = outputs.stop - outputs.start, layer.row_widths(shard)
            tensors = {
                suffix: torch.zeros(height, width, dtype=layer.dtype_of(suffix, serving_dtype))
                for suffix, width in widths.items()
            }
            rows = {suffix: torch.full((height,), -1, device="cpu") for suffix in widths}
            self._members.append(Member(layer, outputs, tensors, rows))

    def _open_members(self) -> list[Member]:
        if self._members is None:
            raise RefusedError(
                f"{self._prefix}: Brevitas weights cannot be replaced in a running engine. "
                "Start a new one."
            )
        return self._members

    def parameters(self) -> dict[str, nn.Parameter]:
        """Empty parameters, by which vLLM's loader finds the way here."""
        parameters = {}
        for member in self._open_members():
            for suffix, tensor in member.tensors.items():
                parameter = nn.Parameter(tensor.new_empty(0), requires_grad=False)
                vars(parameter).update(output_dim=0, weight_loader=self._load, suffix=suffix)
                parameters[suffix] = parameter
        return parameters

    def _source_rows(self, height: int, shard_id: tuple[Any, ...]) -> Tensor:
        """For each of this rank's outputs, the row that vLLM would load into it, or -1."""
        probe = nn.Parameter(torch.full((self._outputs, 1), -1, device="cpu"), requires_grad=False)
        vars(probe).update(output_dim=0)
        self._loader(probe, torch.arange(height, device="cpu")[:, None], *shard_id)
        return probe.data[:, 0]

    def _load(self, parameter: nn.Parameter, whole: Tensor, *shard_id: Any, **named: Any) -> None:
        members, suffix = self._open_members(), vars(parameter)["suffix"]
        try:
            sources = self._source_rows(len(whole), (*shard_id, *named.values()))
        except (AssertionError, RuntimeError, TypeError) as error:
            raise RefusedError(
                f"{self._prefix}: {suffix} of shape {list(whole.shape)} does not fit vLLM's layer. "
                + DAMAGED
            ) from error
        reached = [member for member in members if (sources[member.outputs] >= 0).any()]
        height = sum(member.layer.rows for member in reached)
        for member in reached:
            layer = member.layer
            if suffix not in member.tensors:
                raise RefusedError(f"{layer.name}: {suffix} is no part of its scheme. {DAMAGED}")
            # A model's loader may hand a fused tensor over in pieces, so fewer rows can be right.
            if whole.shape[1:] != (layer.row_widths()[suffix],) or len(whole) > height:
                raise layer.misshapen(suffix, tuple(whole.shape))
            check_values(layer, suffix, whole, self._stored_dtype)
            rows = sources[member.outputs]
            targets = (rows >= 0).nonzero().flatten()
            part = _own_columns(layer, suffix, whole[rows[targets]], self._shard)
            member.tensors[suffix][targets] = part.to(member.tensors[suffix])
            member.rows[suffix][targets] = rows[targets]

    def finish(self, *, must_be_full: bool = True) -> list[Member]:
        """Hand the tensors over. Nothing can be loaded afterwards."""
        members = self._open_members()
        for member in members:
            for suffix, rows in member.rows.items():
                if must_be_full and (rows < 0).any():
                    raise member.layer.missing(suffix)
        self._members = None
        return members
