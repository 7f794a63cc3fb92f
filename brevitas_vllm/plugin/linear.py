"""The method for every class of linear layer, and for the head."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from ..checkpoint.schema import Layer
from ..refusals import REFUSALS, check_layer
from .fused_linear import FusedLinear
from .logical_layer import LogicalLayer
from .method import DenseMethod
from .output_quantizers import OutputQuantizers, output_shard


def _check_bias(layer: Layer, vllm_has_bias: bool) -> None:
    if layer.bias and vllm_has_bias != (layer.bias == "model"):
        word = "with" if vllm_has_bias else "without"
        raise REFUSALS["other-bias"].error(layer.name, with_or_without=word)


class BrevitasLinearMethod(DenseMethod, LinearMethodBase):
    def _match_partitions(self, layer: Any) -> None:
        super()._match_partitions(layer)
        self._output_shards = {}
        for each, sizes in zip(self._layers, self._partition_sizes, strict=True):
            # vLLM's Transformers backend adds the head's bias only on finding it in the file.
            if each.kind != "head":
                _check_bias(each, layer.has_bias)
            if each.scheme.output:
                shard = output_shard(each, sizes, layer.tp_rank, layer.tp_size)
                self._output_shards[each.name] = shard

    def _check_loaded(self, layer: Any, logical: LogicalLayer) -> None:
        """This waits until after loading, because a model may change a layer that it has built."""
        if logical.layer.bias == "model":
            _check_bias(logical.layer, layer.bias is not None)
        unreduced = self._shard.ranks > 1 and not layer.reduce_results
        bias_deferred = getattr(layer, "skip_bias_add", False) and layer.has_bias
        reordered = bool((logical.output_slice.out_indices.diff() <= 0).any())
        check_layer(
            logical.layer.facts(
                sum_is_deferred=unreduced or bias_deferred, outputs_reordered=reordered
            )
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        logical_layers = self._finish_loading(self._loader)
        for logical in logical_layers:
            self._check_loaded(layer, logical)
        gather = tensor_model_parallel_all_gather
        layer.brevitas = FusedLinear(logical_layers, self._shard, gather)
        if self._output_shards:
            layer.brevitas_output = OutputQuantizers(logical_layers, self._output_shards, gather)
            if self._shard.ranks > 1:
                # A hook runs after the layer's all-reduce, also where a vendor has replaced that.
                layer.register_forward_hook(self._after_all_reduce)
        for group in layer.brevitas.groups:
            self._log_kernels(layer.prefix.rpartition(".")[2], group.scheme, group.kernel_names)

    def _quantize_output(self, layer: Any, output: Tensor) -> Tensor:
        return self._run(layer, "brevitas_output", self._output_size, output)

    def _after_all_reduce(self, layer: Any, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self._quantize_output(layer, output[0]), *output[1:]
        return self._quantize_output(layer, output)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self._run(layer, "brevitas", self._output_size, x, bias)
        if self._output_shards and self._shard.ranks == 1:
            return self._quantize_output(layer, output)
        return output
