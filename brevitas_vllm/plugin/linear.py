"""vLLM's method for Brevitas layers, for every class of linear layer and for the head."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from ..errors import RefusedError
from .fused_linear import FusedLinear
from .method import DenseMethod
from .output_quantizers import OutputQuantizers, check_output_order, output_shard


class BrevitasLinearMethod(DenseMethod, LinearMethodBase):
    def _fit_members(self, layer: Any) -> None:
        super()._fit_members(layer)
        self._output_shards = {}
        for member, partitions in zip(self._layers, self._partitions, strict=True):
            # The Transformers backend gives the head its bias only on finding it in the file.
            if member.bias and member.kind != "head" and layer.has_bias != (member.bias == "model"):
                raise RefusedError(
                    f"{member.name}: vLLM builds this layer with{'' if layer.has_bias else 'out'} "
                    "a bias, unlike transformers. Remove its bias or correct the config, and "
                    "export again."
                )
            if member.scheme.output:
                self._output_shards[member.name] = output_shard(
                    member, partitions, layer.tp_rank, layer.tp_size
                )

    def _check_output_is_finished(self, layer: Any, name: str) -> None:
        unreduced = self._shard.ranks > 1 and not layer.reduce_results
        if unreduced or (layer.has_bias and getattr(layer, "skip_bias_add", False)):
            raise RefusedError(
                f"{name}: its output quantizer needs the finished sum, but vLLM's model adds the "
                "bias or the other ranks' parts later. Turn that quantizer off, and export again."
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        members, gather = self._take_members(self._receiver), tensor_model_parallel_all_gather
        for member in members:
            if member.layer.bias == "model" and layer.bias is None:
                raise RefusedError(
                    f"{member.layer.name}: vLLM builds this layer without its bias, and would "
                    "drop it. Remove the bias, and export again."
                )
            if member.layer.scheme.output:
                # Only now, because a model may defer the sum after it has built the layer.
                self._check_output_is_finished(layer, member.layer.name)
                check_output_order(member)
        layer.brevitas = FusedLinear(members, self._shard, gather)
        if self._output_shards:
            layer.brevitas_output = OutputQuantizers(members, self._output_shards, gather)
            if self._shard.ranks > 1:
                # After the layer's own all-reduce, which vendors replace.
                layer.register_forward_hook(self._after_all_reduce)
        kind = layer.prefix.rpartition(".")[2]
        for part in layer.brevitas.parts:
            self._announce(kind, part.scheme, part.kernel_names)

    def _quantize_output(self, layer: Any, sums: Tensor) -> Tensor:
        return self._run(layer, "brevitas_output", self._outputs, sums)

    def _after_all_reduce(self, layer: Any, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self._quantize_output(layer, output[0]), *output[1:]
        return self._quantize_output(layer, output)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self._run(layer, "brevitas", self._outputs, x, bias)
        if self._output_shards and self._shard.ranks == 1:
            return self._quantize_output(layer, output)
        return output
