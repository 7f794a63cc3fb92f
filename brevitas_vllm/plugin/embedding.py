"""vLLM's method for a quantized embedding, which decodes only the rows that are looked up."""

from typing import Any

from torch import Tensor

from ..errors import RefusedError
from ..kernels.portable import PackedWeightBuffers
from ..numerics.linear import packed_weight
from .method import DenseMethod


class PackedEmbedding(PackedWeightBuffers):
    def forward(self, ids: Tensor) -> Tensor:
        return self.decode(ids[:, 0])


class BrevitasEmbeddingMethod(DenseMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        (member,) = self._take_members(self._receiver)
        assert member.layer.scheme.weight
        tensors = member.tensors | member.sliced_extras(self._shard, member.tensors)
        weight = packed_weight(member.layer.scheme.weight, tensors, self._shard)
        layer.brevitas = PackedEmbedding(weight)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return self._run(layer, "brevitas", self._shard.width, input_[..., None])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise RefusedError(
            f"{self.names[0]}: vLLM's model also uses this embedding as its head. Leave the "
            "embedding in float, and export again."
        )
