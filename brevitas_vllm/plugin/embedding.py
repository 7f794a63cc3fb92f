"""The method for a quantized embedding. It decodes only the rows that are looked up."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..kernels.portable import PackedWeightBuffers
from ..numerics.linear import packed_weight
from ..refusals import REFUSALS
from ..vllm_utils.tracing import OnCall
from .dense_method import DenseMethod


class PackedEmbedding(PackedWeightBuffers):
    def forward(self, ids: Tensor) -> Tensor:
        return self.decode(ids[:, 0])


class BrevitasEmbeddingMethod(DenseMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        (logical,) = self._finish_loading(self._loader)
        assert logical.layer.scheme.weight
        tensors = logical.tensors | logical.sharded_extras(self._shard, logical.tensors)
        weight = packed_weight(logical.layer.scheme.weight, tensors, self._shard)
        layer.brevitas = PackedEmbedding(weight)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return self._run(layer, "brevitas", self._shard.width, input_[..., None])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise REFUSALS["embedding-as-head"].error(self.names[0])

    def trace(self, layer: Any, on_call: OnCall) -> Mapping[str, str]:
        """A lookup has no intermediate values, so there are no calls to report."""
        return {self.names[0]: "lookup"}
