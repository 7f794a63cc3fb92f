"""Receives a layer's tensors from vLLM's loader, and keeps this rank's part of each.

vLLM's loaders assume that the members of a fused layer have one format, and cannot cut a group
or a byte. So they are given a column of row numbers to shard, and the rows they pick are copied
here. That leaves fusion, replicated KV heads and each subclass's own layout to vLLM.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.dtypes import dtype_of
from ..checkpoint.reader import check_values
from ..checkpoint.schema import DAMAGED, Layer
from ..errors import RefusedError
from ..numerics.packing import slice_packed
from ..numerics.sharding import Shard
from ..vllm_utils.row_order_probe import MARKS, REARRANGED, is_transposed, row_order


@dataclass(frozen=True)
class OutputSlice:
    """Where a layer of the checkpoint lies among this rank's outputs."""

    name: str
    outputs: slice
    rows: Tensor  # the checkpoint row of each output; a padded vocabulary has fewer than outputs


@dataclass
class LogicalLayer:
    """This rank's part of one layer of the checkpoint."""

    layer: Layer
    place: OutputSlice
    tensors: dict[str, Tensor]
    filled: dict[str, Tensor]
    extras: dict[str, Tensor] = field(default_factory=dict)
    orders: dict[str, Tensor] = field(default_factory=dict)  # in which each tensor's rows arrive

    @property
    def like(self) -> Tensor:
        """A tensor in the engine's dtype, on its device."""
        tensors = self.tensors | self.extras
        return tensors["weight_scale" if self.layer.scheme.weight else "weight"]

    def sliced_extras(self, shard: Shard, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of the extras that have a column for each of the weight's."""
        sliced = {}
        if "low_rank_down" in self.extras:
            sliced["low_rank_down"] = self.extras["low_rank_down"][:, shard.columns].clone()
        if "weight_group" in tensors:
            used, index = tensors["weight_group"].unique(return_inverse=True)
            sliced["weight_group"] = index.int()
            for suffix in {"weight_scale", "weight_zero_point"} & self.extras.keys():
                sliced[suffix] = self.extras[suffix][used, shard.columns]
        return sliced


def own_part(layer: Layer, suffix: str, rows: Tensor, shard: Shard) -> Tensor:
    """This rank's columns of some rows of a tensor."""
    spec, shard = layer.scheme.weight, shard.resized(layer.padded_in_features)
    if suffix == "weight":
        return rows[:, shard.columns]
    if spec and suffix == "weight_packed":
        return slice_packed(rows, spec.element.bits, shard.start, shard.stop)
    if spec and suffix in ("weight_scale", "weight_zero_point"):
        return rows[:, shard.groups(spec.group_size)]
    return rows


class ShardLoader:
    def __init__(
        self,
        layers: Sequence[Layer],
        heights: Sequence[int],
        padding: int,
        shard: Shard,
        dtypes: tuple[torch.dtype, torch.dtype],
        loader: Callable[..., None],
    ) -> None:
        """This rank has `heights` outputs of the `layers`, of which the last `padding` stay zero.

        `dtypes` are the checkpoint's and the engine's. `loader` is the vLLM layer's own.
        """
        self._names = " + ".join(layer.name for layer in layers)
        self._shard, self._loader = shard, loader
        self._outputs = sum(heights)
        self._stored_dtype, serving_dtype = dtypes
        self._members: list[LogicalLayer] | None = []
        self._transposed = False
        start = 0
        for layer, height in zip(layers, heights, strict=True):
            tensors = {
                suffix: torch.zeros(height, width, dtype=dtype_of(layer, suffix, serving_dtype))
                for suffix, width in layer.row_widths(shard).items()
            }
            rows = torch.zeros(height - padding, dtype=torch.int32, device="cpu")
            place = OutputSlice(layer.name, slice(start, start + height), rows)
            filled = {suffix: rows.bool() for suffix in tensors}
            self._members.append(LogicalLayer(layer, place, tensors, filled))
            start += height

    def _open_members(self) -> list[LogicalLayer]:
        if self._members is None:
            raise RefusedError(
                f"{self._names}: Brevitas weights cannot be replaced in a running engine. "
                "Start a new one."
            )
        return self._members

    def _source_rows(self, height: int, shard_id: tuple[Any, ...]) -> Tensor:
        """For each of this rank's outputs, the row that vLLM would load into it, or -1."""
        # Counted from one, because vLLM fills a vocabulary's padding with zeros.
        numbers = torch.arange(1, height + 1, device="cpu")[:, None]
        probe = nn.Parameter(numbers.new_zeros(self._outputs, 1), requires_grad=False)
        vars(probe).update(output_dim=0)
        self._loader(probe, numbers, *shard_id)
        return probe.data[:, 0] - 1

    def _reached(self, sources: Tensor) -> list[LogicalLayer]:
        return [m for m in self._open_members() if (sources[m.place.outputs] >= 0).any()]

    def _note_order(self, suffix: str, marks: Tensor, shard_id: tuple[Any, ...]) -> None:
        if suffix == "weight":
            self._transposed = is_transposed(marks)
            marks = marks.T if self._transposed else marks
        order = row_order(marks)
        if order is None or len(order) not in [m.layer.out_features for m in self._open_members()]:
            raise RefusedError(f"{self._names}: {REARRANGED}")
        for member in self._reached(self._source_rows(len(order), shard_id)):
            member.orders[suffix] = order

    def load(self, suffix: str, whole: Tensor, shard_id: tuple[Any, ...]) -> None:
        self._open_members()
        if whole.dtype == MARKS:
            self._note_order(suffix, whole, shard_id)
            return
        whole = whole.T if suffix == "weight" and self._transposed else whole
        misfit = RefusedError(
            f"{self._names}: {suffix} of shape {list(whole.shape)} does not fit. {DAMAGED}"
        )
        try:
            sources = self._source_rows(len(whole), shard_id)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise misfit from error
        reached = self._reached(sources)
        # vLLM would drop spare rows without a word, and shift the others.
        if reached and len(whole) != sum(member.layer.out_features for member in reached):
            raise (
                reached[0].layer.misshapen(suffix, tuple(whole.shape))
                if len(reached) == 1
                else misfit
            )
        pieces = whole.split([member.layer.out_features for member in reached]) if reached else ()
        for member, piece in zip(reached, pieces, strict=True):
            layer = member.layer
            if suffix not in member.tensors:
                raise RefusedError(f"{layer.name}: {suffix} is no part of its scheme. {DAMAGED}")
            if piece.shape[1:] != (layer.row_widths()[suffix],):
                raise layer.misshapen(suffix, tuple(whole.shape))
            check_values(layer, suffix, piece, self._stored_dtype)
        first_row = 0
        for member, piece in zip(reached, pieces, strict=True):
            rows = sources[member.place.outputs]
            targets = (rows >= 0).nonzero().flatten()
            own_rows = rows[targets] - first_row
            part = own_part(member.layer, suffix, piece[own_rows], self._shard)
            member.tensors[suffix][targets] = part.to(member.tensors[suffix])
            member.filled[suffix][targets] = True
            member.place.rows[targets] = own_rows.int()
            first_row += len(piece)

    def finish(self, *, must_be_full: bool = True) -> list[LogicalLayer]:
        """Hand the tensors over. Nothing can be loaded afterwards."""
        members = self._open_members()
        for member in members:
            for suffix, filled in member.filled.items():
                if must_be_full and not filled.all():
                    raise member.layer.missing(suffix)
            if order := list(member.orders.values()):
                alike = all(torch.equal(order[0], other) for other in order)
                if not alike or member.orders.keys() != {"weight", *member.tensors}:
                    raise RefusedError(f"{member.layer.name}: {REARRANGED}")
                member.place.rows.copy_(order[0][member.place.rows])
        self._members = None
        return members
