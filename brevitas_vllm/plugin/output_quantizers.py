"""Output quantizers, which need a layer's finished sums."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..checkpoint.schema import Layer
from ..errors import RefusedError
from ..numerics.activations import Gather
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec
from .activation_ops import QuantizeOp
from .shard_loader import LogicalLayer, OutputSlice


def _notices_order(spec: ActivationSpec) -> bool:
    """An extreme is the same in any order and with copies, but for a tie of signed peaks."""
    return bool(spec.dynamic and (spec.group_size or spec.dynamic.statistic == "signed_absmax"))


def output_shard(layer: Layer, partitions: Sequence[int], rank: int, ranks: int) -> Shard:
    """How a member's outputs look to its quantizer, if `ranks` divide them into `partitions`."""
    spec, size = layer.scheme.output, sum(partitions)
    assert spec is not None
    whole_groups = spec.group_size and not any(n % spec.group_size for n in partitions)
    if not spec.dynamic or whole_groups or size == layer.out_features:
        return Shard(size)
    if len(partitions) == 1:
        copies = size * ranks // layer.out_features  # of a KV head
        return Shard(layer.out_features, rank // copies, ranks // copies)
    if not _notices_order(spec):
        return Shard(size * ranks, rank, ranks)
    raise RefusedError(
        f"{layer.name}: at TP {ranks}, vLLM reorders this layer's outputs, which its output "
        f"quantizer ({spec}) would notice. Use TP 1, or a static output scale."
    )


def check_output_order(member: LogicalLayer) -> None:
    spec = member.layer.scheme.output
    in_order = bool((member.place.rows.diff() > 0).all())
    if spec and _notices_order(spec) and not in_order:
        raise RefusedError(
            f"{member.layer.name}: vLLM reorders this layer's outputs, which its output quantizer "
            f"({spec}) would notice. Use a static output scale."
        )


def _once_each(gather: Gather, shard: Shard) -> Gather:
    """Leave out the ranks that only hold a copy of their neighbour's outputs."""

    def gather_distinct(mine: Tensor) -> Tensor:
        return gather(mine).reshape(len(mine), shard.ranks, -1, mine.shape[1])[:, :, 0].flatten(1)

    return gather_distinct


class OutputQuantizers(nn.Module):
    def __init__(
        self, members: Sequence[LogicalLayer], shards: dict[str, Shard], gather: Gather
    ) -> None:
        super().__init__()
        self.quantizers: list[tuple[OutputSlice, QuantizeOp]] = []
        for member in members:
            if member.layer.scheme.output:
                shard = shards[member.layer.name]
                quantizer = QuantizeOp(member, "output", shard, _once_each(gather, shard))
                quantizer.kernel.with_values = True
                self.quantizers.append((member.place, quantizer))
        self._registered = nn.ModuleList(quantizer for _, quantizer in self.quantizers)

    def forward(self, sums: Tensor) -> Tensor:
        result = sums.clone()
        for place, quantizer in self.quantizers:
            result[:, place.outputs] = quantizer(sums[:, place.outputs]).dequantize()
        return result
