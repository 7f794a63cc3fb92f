"""Matches a vLLM layer's partitions with the checkpoint's layers, for all but routed experts."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RefusedError
from ..numerics.sharding import Shard
from ..refusals import REFUSALS
from .method import BrevitasMethod, empty_parameter, other_shape, weakly_bound


def _unsharded_partition_sizes(layer: Any) -> list[int]:
    """The size of each of a layer's partitions over all ranks, without replicas or padding."""
    if hasattr(layer, "org_vocab_size"):
        return [layer.org_vocab_size]
    first, *others = layer.output_partition_sizes
    ranks = layer.output_size // sum(layer.output_partition_sizes)
    replicas = getattr(layer, "num_kv_head_replicas", 1)
    return [first * ranks, *(size * ranks // replicas for size in others)]


def partition_edges(heights: Sequence[int | None], partitions: Sequence[int]) -> list[int] | None:
    """Where each layer's partitions begin and end, or None if no division fits.

    A height is a layer's number of outputs. That of a float layer is not known, and fits any.
    """
    if not heights:
        return None if partitions else [0]
    for count, total in enumerate(accumulate(partitions), 1):
        rest = (
            partition_edges(heights[1:], partitions[count:])
            if heights[0] in (None, total)
            else None
        )
        if rest is not None:
            return [0, *(count + edge for edge in rest)]
    return None


class DenseMethod(BrevitasMethod):
    """For every layer but routed experts: a linear layer, the head or an embedding."""

    _has_own_loader = False

    def make_parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        return {suffix: empty_parameter(suffix, self._load, self._dtype) for suffix in suffixes}

    def _load(self, param: nn.Parameter, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        self._loader.load(vars(param)["suffix"], tensor, (*args, *kwargs.values()))

    def _match_partitions(self, layer: Any) -> None:
        """Set `_layers`, and for each of them the sizes of its partitions on this rank.

        vLLM's `qkv_proj` has three partitions. The checkpoint may have a layer for each, or one
        for all. Qwen3.5 has one layer for three of four partitions, and another for the last.
        """
        unsharded, sizes = _unsharded_partition_sizes(layer), list(layer.output_partition_sizes)
        manifest = self._checkpoint.manifest
        known = [manifest.layer(name) if name in manifest.layers else None for name in self.names]
        edges = partition_edges([each.out_features if each else None for each in known], unsharded)
        self._misfit: RefusedError | None = None
        if edges is None and len(known) == 1 and known[0]:
            # This is refused in `before_loading`, unless the model has a loader for the difference.
            self._misfit = other_shape(known[0], sum(unsharded), layer.input_size)
            edges, unsharded = [0, len(sizes)], [known[0].out_features]
        elif edges is None and len(known) != len(sizes):
            layers = ", ".join(self.names)
            raise REFUSALS["other-split"].error(layer.prefix, partitions=len(sizes), layers=layers)
        spans = [slice(*pair) for pair in pairwise(edges or range(len(sizes) + 1))]
        self._partition_sizes = [sizes[span] for span in spans]
        self._layers = [
            self._checkpoint_layer(name, sum(unsharded[span]), layer.input_size)
            for name, span in zip(self.names, spans, strict=True)
        ]

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._set_up(layer, layer.prefix, params_dtype)
        # Only a row-parallel layer splits its input. Any other has the whole of it, as one shard.
        ranks = input_size // input_size_per_partition
        self._shard = Shard(input_size, layer.tp_rank if ranks > 1 else 0, ranks)
        self._output_size = sum(output_partition_sizes)
        self._match_partitions(layer)
        unpadded = getattr(layer, "num_org_embeddings_per_partition", self._output_size)
        self._loader = self._shard_loader(
            self._layers,
            list(map(sum, self._partition_sizes)),
            self._shard,
            extra_weight_attrs["weight_loader"],
            padding=self._output_size - unpadded,
        )
        self._register_parameters(layer, self._layers)
        if self._misfit and "weight_scale" not in layer._parameters:
            layer.register_parameter(*self.make_parameters(["weight_scale"]).popitem())

    def before_loading(self, layer: Any) -> None:
        """A model may put a loader of its own on a layer's parameters, which then picks the rows.

        Mamba-2 does so for `weight_scale`, to give each rank a copy of a group that they share.
        """
        ours = (param for param in layer.parameters(recurse=False) if hasattr(param, "suffix"))
        load = weakly_bound(self._load)
        for param in (param for param in ours if param.weight_loader != load):
            self._loader.weight_loader, param.weight_loader = param.weight_loader, load
            self._has_own_loader = True
        if self._misfit and not self._has_own_loader:
            raise self._misfit
