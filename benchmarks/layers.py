"""The layers that are timed: seeded random weights, behind each kernel that serves them."""

import copy
from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor, nn

from brevitas_vllm.kernels import KERNELS
from brevitas_vllm.numerics.packing import packed_width
from brevitas_vllm.numerics.specs import ActivationSpec, IntFormat, ScaleRule, Scheme, WeightSpec
from brevitas_vllm.numerics.tensors import PackedWeight
from brevitas_vllm.sharding import Shard

DTYPE = torch.bfloat16
FLOATS = {"bf16": torch.bfloat16, "fp32": torch.float32}
SCHEMES = {
    "w8a8": Scheme(
        WeightSpec(IntFormat(8), "channel"),
        ActivationSpec(IntFormat(8), "token", dynamic=ScaleRule("absmax", 128.0, 1e-10)),
    ),
    "w4a16": Scheme(WeightSpec(IntFormat(4, signed=False), "group", 128, zero_point=True)),
    "w8a16": Scheme(WeightSpec(IntFormat(8), "channel")),
}
# More than the last-level cache that one core of a server can fill.
_ROTATED_BYTES = 1 << 29


def random_weight(spec: WeightSpec, rows: int, columns: int) -> PackedWeight:
    shard, element = Shard(columns), spec.element
    packed = torch.randint(256, (rows, packed_width(columns, element.bits)), dtype=torch.uint8)
    shape = (rows, shard.group_count(spec.group_size))
    scale = ((1 + torch.rand(shape)) / element.max_value / 16).to(DTYPE)
    zero_point = (torch.rand(shape) * element.max_value).round().to(DTYPE)
    return PackedWeight(spec, packed, scale, zero_point if spec.zero_point else None, shard)


def kernels_for(scheme: Scheme) -> list[type]:
    assert scheme.weight is not None
    weight = random_weight(scheme.weight, 16, 128)
    return [kernel for kernel in KERNELS if kernel.supports(weight, scheme.input)]


def out_of_cache(layer: nn.Module) -> Iterator[nn.Module]:
    """Copies of `layer` in turn, so that each call reads its weights from memory."""
    tensors: list[Tensor] = [*layer.parameters(), *layer.buffers()]
    count = -(-_ROTATED_BYTES // sum(tensor.nbytes for tensor in tensors))
    return cycle([copy.deepcopy(layer) for _ in range(count)])
