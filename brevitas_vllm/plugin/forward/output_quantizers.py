"""Output quantizers. They run after the bias and any all-reduce, on the finished sum."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...checkpoint.schema import Layer
from ...numerics.activations import Gather
from ...numerics.sharding import Shard
from ...refusals import check_layer
from .activation_ops import QuantizeOp
from .logical_layer import LogicalLayer, OutputSlice


def output_shard(layer: Layer, partition_sizes: Sequence[int], rank: int, ranks: int) -> Shard:
    """Which part of the layer's output this rank has, as far as its quantizer needs to know."""
    spec, size = layer.scheme.output, sum(partition_sizes)
    assert spec is not None
    whole_groups = spec.group_size and not any(n % spec.group_size for n in partition_sizes)
    if not spec.dynamic or whole_groups or size == layer.out_features:
        return Shard(size)  # The scales need nothing from other ranks.
    if len(partition_sizes) == 1:
        replicas = size * ranks // layer.out_features  # Several ranks may hold the same KV head.
        return Shard(layer.out_features, rank // replicas, ranks // replicas)
    # In a layer that is fused on disk, each rank has a piece of every partition.
    check_layer(layer.facts(outputs_reordered=True))
    return Shard(size * ranks, rank, ranks)


def _without_replicas(gather: Gather, shard: Shard) -> Gather:
    """A gather that leaves out the ranks which hold the same outputs as the rank before."""

    def gather_distinct(local: Tensor) -> Tensor:
        by_shard = gather(local).reshape(len(local), shard.ranks, -1, local.shape[1])
        return by_shard[:, :, 0].flatten(1)

    return gather_distinct


class OutputQuantizers(nn.Module):
    def __init__(
        self, layers: Sequence[LogicalLayer], shards: dict[str, Shard], gather: Gather
    ) -> None:
        super().__init__()
        self.quantizers: list[tuple[OutputSlice, QuantizeOp]] = []
        for logical in layers:
            if logical.layer.scheme.output:
                shard = shards[logical.layer.name]
                quantizer = QuantizeOp(logical, "output", shard, _without_replicas(gather, shard))
                quantizer.kernel.with_values = True
                self.quantizers.append((logical.output_slice, quantizer))
        self._registered = nn.ModuleList(quantizer for _, quantizer in self.quantizers)

    def forward(self, output: Tensor) -> Tensor:
        result = output.clone()
        for output_slice, quantizer in self.quantizers:
            columns = output_slice.outputs
            result[:, columns] = quantizer(output[:, columns]).dequantize()
        return result
