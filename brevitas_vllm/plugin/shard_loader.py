"""Receives a layer's tensors from vLLM's loader, and keeps this rank's part of each.

vLLM's `weight_loader` assumes that all layers in a fused one have the same format, and it cannot
cut a group or a byte. So it never gets our tensors. It gets a column of row numbers to shard, and
we copy the rows that it picks. That leaves fusion, replicated KV heads and each subclass's own
layout to vLLM. We then cut the input features ourselves, which matters for a row-parallel layer.

A stored tensor has one row for each output feature. So here a "row" is always the checkpoint's,
and an "output" is one of the output features that this rank computes for the fused layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.dtypes import dtype_of
from ..checkpoint.reader import check_values
from ..checkpoint.schema import DAMAGED, Layer
from ..errors import RefusedError
from ..numerics.sharding import Shard
from ..numerics.specs import Scheme
from ..refusals import REFUSALS
from ..vllm_utils.row_order_probe import PROBE_DTYPE, row_order, rows_loaded
from .forward.logical_layer import LogicalLayer, OutputSlice, shard_columns

_REARRANGED = REFUSALS["rearranged-weight"]


class ShardLoader:
    def __init__(
        self,
        layers: Sequence[Layer],
        output_sizes: Sequence[int],
        shard: Shard,
        weight_loader: Callable[..., None],
        *,
        stored_dtype: torch.dtype,
        params_dtype: torch.dtype,
        layer_of_probe: Callable[[Tensor], Layer],
        padding: int = 0,
    ) -> None:
        """`output_sizes` says how many outputs of each layer this rank has.

        The last `padding` of them pad a vocabulary, and stay zero. `weight_loader` is vLLM's.
        """
        self._name = " + ".join(layer.name for layer in layers)
        self.weight_loader, self._layer_of_probe = weight_loader, layer_of_probe
        self._shard, self._stored_dtype, self._params_dtype = shard, stored_dtype, params_dtype
        self._output_size = sum(output_sizes)
        edges = pairwise(accumulate(output_sizes, initial=0))
        self._padding, self._transposed = padding, False
        # By the layer's name and the tensor's suffix: which of this rank's rows have arrived, and
        # the order in which the model passes the checkpoint's rows on.
        self._filled: dict[str, dict[str, Tensor]] = {}
        self._row_orders: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._places = [(layer, slice(*pair)) for layer, pair in zip(layers, edges, strict=True)]
        self._logical_layers = [self._empty(*place) for place in self._places]
        self._device = next(iter(self._logical_layers[0].tensors.values())).device

    def restart(self) -> None:
        """Take a whole set of tensors again. They wait on the host, since the device is full."""
        self._row_orders.clear()
        with torch.device("cpu"):
            self._logical_layers = [self._empty(*place) for place in self._places]

    def _empty(self, layer: Layer, outputs: slice) -> LogicalLayer:
        size = outputs.stop - outputs.start
        tensors = {
            suffix: torch.zeros(size, width, dtype=dtype_of(layer, suffix, self._params_dtype))
            for suffix, width in layer.row_widths(self._shard).items()
        }
        out_indices = torch.zeros(size - self._padding, dtype=torch.int32, device="cpu")
        self._filled[layer.name] = {suffix: out_indices.bool() for suffix in tensors}
        return LogicalLayer(layer, OutputSlice(layer.name, outputs, out_indices), tensors)

    def _extend(self, layer: Layer, copy: LogicalLayer) -> None:
        """vLLM loads `layer` into the outputs of `copy` too, as gemma4 loads K for V."""
        index = next(at for at, each in enumerate(self._logical_layers) if each is copy)
        before = self._logical_layers[index - 1]
        if not index or before.layer.name != layer.name or copy.layer.scheme != Scheme():
            raise _REARRANGED.error(layer.name)
        outputs = slice(before.output_slice.outputs.start, copy.output_slice.outputs.stop)
        with next(iter(before.tensors.values())).device:
            self._logical_layers[index - 1 : index + 1] = [self._empty(before.layer, outputs)]

    def _route(self, shard_id: tuple[Any, ...]) -> tuple[list[LogicalLayer], Tensor]:
        """The layers that a tensor with this `shard_id` is for, and its row for each output."""
        # The count comes from the manifest, since a damaged tensor's own would confuse vLLM's
        # loader. We do not know yet which layer `shard_id` means, so we number the rows of the
        # largest one. The loader ignores any rows beyond those that it expects.
        heights = [logical.layer.out_features for logical in self._logical_layers]
        for_one_layer = bool(shard_id) and isinstance(shard_id[0], str | int)
        numbers = torch.arange(max(heights) if for_one_layer else sum(heights), device="cpu")
        row_of_output = rows_loaded(self.weight_loader, numbers, self._output_size, *shard_id)
        gets_a_row = row_of_output >= 0
        targets = [x for x in self._logical_layers if gets_a_row[x.output_slice.outputs].any()]
        return targets, row_of_output

    def _note_row_order(self, suffix: str, probe: Tensor, shard_id: tuple[Any, ...]) -> None:
        if suffix == "weight":
            # vLLM transposes each `weight` of a model with `Conv1D` layers, although we store them
            # as `nn.Linear` does. So a probe that cannot be read gets a second try, transposed.
            self._transposed = probe.ndim == 2 and row_order(probe) is None
            probe = probe.T if self._transposed else probe
        order = row_order(probe)
        if order is None or len(order) not in [x.layer.out_features for x in self._logical_layers]:
            raise _REARRANGED.error(self._name)
        layer, targets = self._layer_of_probe(probe), self._route(shard_id)[0]
        if len(targets) == 1 and targets[0].layer.name != layer.name:
            self._extend(layer, targets[0])
        self._row_orders[layer.name][suffix] = order

    def _as_stored(self, layer: Layer, suffix: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For rows of the weight that the model passes on: those of the file, and of this tensor.

        The last two differ if the model reorders a weight, but not a tensor with this suffix.
        """
        if not (orders := self._row_orders[layer.name]):
            return rows, rows
        if not orders.keys() >= {"weight", suffix}:
            raise _REARRANGED.error(layer.name)
        stored = orders["weight"][rows]
        return stored, orders[suffix].argsort()[stored]

    def _split(self, suffix: str, tensor: Tensor, layers: Sequence[Layer]) -> Sequence[Tensor]:
        """One checked piece for each layer. There are several if the tensor arrives fused."""
        heights = [layer.out_features for layer in layers]
        if tensor.shape[:1] != (sum(heights),):
            if len(layers) == 1 and suffix in layers[0].row_widths():
                raise layers[0].misshapen(suffix, tuple(tensor.shape))
            shape = list(tensor.shape)
            raise RefusedError(f"{self._name}: {suffix} of shape {shape} does not fit. {DAMAGED}")
        pieces: Sequence[Tensor] = tensor.split(heights)
        for layer, piece in zip(layers, pieces, strict=True):
            if suffix not in layer.row_widths():
                raise RefusedError(f"{layer.name}: {suffix} is no part of its scheme. {DAMAGED}")
            if piece.shape[1:] != (layer.row_widths()[suffix],):
                raise layer.misshapen(suffix, tuple(tensor.shape))
            check_values(layer, suffix, piece, self._stored_dtype)
        return pieces

    def load(self, suffix: str, tensor: Tensor, shard_id: tuple[Any, ...]) -> None:
        """`tensor` is whole, as in the checkpoint. `shard_id` has vLLM's one argument, or none."""
        if not self._logical_layers:
            raise REFUSALS["reload-tensors"].error(self._name)
        if tensor.dtype == PROBE_DTYPE:
            self._note_row_order(suffix, tensor, shard_id)
            return
        tensor = tensor.T if suffix == "weight" and self._transposed else tensor
        targets, row_of_output = self._route(shard_id)
        if not targets:  # This rank has only the padding of a small vocabulary.
            return
        pieces = self._split(suffix, tensor, [logical.layer for logical in targets])
        first_row = 0
        for logical, piece in zip(targets, pieces, strict=True):
            # `outputs` are this layer's outputs that the tensor fills, and `rows` are their rows in
            # `piece`. A tensor that arrives fused numbers its rows on from layer to layer.
            sources = row_of_output[logical.output_slice.outputs]
            outputs = (sources >= 0).nonzero().flatten()
            stored, rows = self._as_stored(logical.layer, suffix, sources[outputs] - first_row)
            part = shard_columns(logical.layer, suffix, piece[rows], self._shard)
            logical.tensors[suffix][outputs] = part.to(logical.tensors[suffix])
            logical.output_slice.out_indices[outputs] = stored.int()
            self._filled[logical.layer.name][suffix][outputs] = True
            first_row += len(piece)

    def finish(self, *, must_be_full: bool = True) -> list[LogicalLayer]:
        """Hand the tensors over. Nothing can be loaded afterwards, until `restart`."""
        if not self._logical_layers:
            raise REFUSALS["reload-tensors"].error(self._name)
        for logical in self._logical_layers:
            if not must_be_full:  # No tensor has said which rows these are, so any order will do.
                indices = logical.output_slice.out_indices
                indices.copy_(torch.arange(len(indices), device="cpu"))
            for suffix, filled in self._filled[logical.layer.name].items():
                if must_be_full and not filled.all():
                    raise REFUSALS["never-loaded"].error(logical.layer.name, suffix=suffix)
        layers, self._logical_layers = self._logical_layers, []
        for logical in layers:
            logical.tensors = {key: each.to(self._device) for key, each in logical.tensors.items()}
        self._filled.clear()
        self._row_orders.clear()
        return layers
