"""The method for every class of linear layer, and for the head."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import LinearMethodBase

from ..numerics.sharding import Shard
from ..refusals import check_layer
from .dense_method import DenseMethod
from .forward.activation_ops import input_needs_other_ranks
from .forward.fused_linear import FusedLinear
from .forward.logical_layer import LogicalLayer
from .forward.output_quantizers import OutputQuantizers, output_shard
from .method import check_bias


def _group_of(layer: Any) -> Any:
    """The ranks that split the layer. vllm-ascend splits some over other groups than vLLM's TP."""
    owners: Any = getattr(layer, "custom_op", None), layer
    groups = (owner.comm_group for owner in owners if hasattr(owner, "comm_group"))
    return next(groups, None) or get_tp_group()


class BrevitasLinearMethod(DenseMethod, LinearMethodBase):
    def _match_partitions(self, layer: Any) -> None:
        super()._match_partitions(layer)
        self._output_shards = {}
        for each, sizes in zip(self._layers, self._partition_sizes, strict=True):
            # vLLM's Transformers backend adds the head's bias only on finding it in the file, and
            # a vendor's layer may not say beforehand whether it has one.
            if each.kind != "head" and hasattr(layer, "has_bias"):
                check_bias(each, layer.has_bias)
            if each.scheme.output:
                shard = output_shard(each, sizes, layer.tp_rank, layer.tp_size)
                self._output_shards[each.name] = shard
        # vLLM's LoRA layers run no hook of the layer that they wrap, and add to its partial sum.
        has_lora = self._vllm_config.lora_config is not None
        self._reduces = has_lora and bool(self._output_shards) and self._shard.ranks > 1
        self.runs_a_collective = (
            self._reduces
            or any(input_needs_other_ranks(each.scheme, self._shard) for each in self._layers)
            or any(shard.ranks > 1 for shard in self._output_shards.values())
        )

    def _repeats_outputs(self, logical: LogicalLayer) -> bool:
        indices = logical.output_slice.out_indices
        return self._misfit is not None or len(indices.unique()) < len(indices)

    def _check_loaded(self, layer: Any, logical: LogicalLayer) -> None:
        """This waits until after loading, because a model may change a layer that it has built."""
        has_bias = layer.bias is not None
        if logical.layer.bias == "model" or logical.layer.kind != "head":
            check_bias(logical.layer, has_bias)
        unreduced = self._shard.ranks > 1 and not layer.reduce_results
        bias_deferred = getattr(layer, "skip_bias_add", False) and has_bias
        reordered = bool((logical.output_slice.out_indices.diff() <= 0).any())
        check_layer(
            logical.layer.facts(
                sum_is_deferred=unreduced or bias_deferred,
                outputs_reordered=reordered,
                outputs_repeated=self._repeats_outputs(logical),
            )
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        logical_layers = self._finish_loading(self._loader)
        for logical in logical_layers:
            self._check_loaded(layer, logical)
            if logical.layer.scheme.output and self._repeats_outputs(logical):
                self._output_shards[logical.layer.name] = Shard(
                    len(logical.output_slice.out_indices)
                )
        gather = partial(_group_of(layer).all_gather, dim=-1)
        layer.brevitas = FusedLinear(logical_layers, self._shard, gather)
        if self._output_shards:
            layer.brevitas_output = OutputQuantizers(logical_layers, self._output_shards, gather)
            if self._shard.ranks > 1 and not self._reduces:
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

    def _own_columns(self, result: Tensor) -> Tensor:
        """Zeroes the other ranks' share, so that the next all-reduce gives `result` exactly."""
        size, rank, ranks = self._output_size, self._shard.rank, self._shard.ranks
        start, stop = size * rank // ranks, size * (rank + 1) // ranks
        return pad(result[..., start:stop], (start, size - stop))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self._run(layer, "brevitas", self._output_size, x, bias)
        if self._reduces:
            total = _group_of(layer).all_reduce(output)
            return self._own_columns(self._quantize_output(layer, total))
        if self._output_shards and self._shard.ranks == 1:
            return self._quantize_output(layer, output)
        return output
