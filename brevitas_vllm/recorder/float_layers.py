"""Records the linear layers, the head and the embedding, unless Brevitas has quantized the model.

It sees each module only from outside, so it works for any class that a back end puts there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..engines.job import FloatLayer
from ..numerics.cublas import sum_in_float32
from ..numerics.sharding import Shard
from ..vllm_utils.observing import observe
from ..vllm_utils.tracing import LinearCall
from .base import RankRecorder, wrap_method
from .embedding import is_embedding, watch_embedding
from .float_names import LoadedRows, find_float_layers
from .linear import absorbed_layers, call_once, defers_bias
from .quantized import is_traceable
from .tap import Tap
from .vllm_methods import check_attention, keep_input_unquantized, kernel_of


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _linear_call(layer: Any, x: Tensor, output: Tensor) -> LinearCall | None:
    """What this rank computed, or None if the layer also moves tokens between ranks.

    It is None too if the input is this rank's term of a sum, which vLLM reduces only afterwards.
    """
    if getattr(layer, "reduce_commutative", False) and get_tp_group().world_size > 1:
        return None
    sizes = layer.weight.shape if isinstance(layer, nn.Linear) else None
    in_features = sizes[1] if sizes else layer.input_size
    outputs = sizes[0] if sizes else sum(layer.output_partition_sizes)
    shard = Shard(in_features)
    if isinstance(layer, RowParallelLinear):
        shard = Shard(in_features, layer.tp_rank, layer.tp_size)
        x = x if layer.input_is_parallel else x[:, shard.columns]
    elif getattr(layer, "gather_output", False):
        output = output.chunk(layer.tp_size, dim=1)[layer.tp_rank]
    if x.shape[1] != shard.size or output.shape != (len(x), outputs):
        return None
    return LinearCall(
        x,
        shard,
        output,
        torch.arange(0),  # This is known for each of the module's layers.
        all_reduced=shard.ranks > 1 and layer.reduce_results,
        bias_deferred=defers_bias(layer),
    )


def _watch_linear(layer: Any, on_call: Callable[[Any], None], *, absorbed: bool) -> None:
    def report(x: Tensor, output: Tensor) -> None:
        call = _linear_call(layer, _as_rows(x), _as_rows(output))
        on_call(call and replace(call, absorbed=absorbed))

    def forward(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x, result = (*args, *kwargs.values())[0], compute(*args, **kwargs)
        return (tap(x, result[0]), *result[1:]) if isinstance(result, tuple) else tap(x, result)

    tap = Tap(report)
    wrap_method(layer, "forward", forward)


def _watch_head(layer: Any, on_call: Callable[[LinearCall], None]) -> None:
    """vLLM does not call a head. It calls the head's method, which a tied embedding also has."""
    indices = layer.shard_indices
    out_indices = torch.arange(indices.org_vocab_start_index, indices.org_vocab_end_index)

    def report(x: Tensor, output: Tensor) -> None:
        unpadded = _as_rows(output)[:, : len(out_indices)]
        on_call(LinearCall(_as_rows(x), Shard(x.shape[-1]), unpadded, out_indices))

    def apply(compute: Callable[..., Tensor], head: Any, x: Tensor, *args: Any, **kw: Any) -> Any:
        output = compute(head, x, *args, **kw)
        observe(report, x, output)
        return output

    wrap_method(layer.quant_method, "apply", apply)


def attach_head(recorder: RankRecorder) -> None:
    names: list[str] = []

    def report(call: LinearCall) -> None:
        for name in names:
            recorder.add(name, call)

    for module in recorder.model.modules():
        if isinstance(module, VocabParallelEmbedding) and not is_traceable(module):
            _watch_head(module, report)
    recorder.on_float_layers.append(
        lambda layers: names.extend(x.layer.name for x in layers if x.layer.kind == "head")
    )


def attach(recorder: RankRecorder) -> None:
    # The bounds assume this, and in a quantized engine the plugin has set it.
    sum_in_float32()
    model, absorbed = recorder.model, absorbed_layers(recorder.model)
    layers_of: dict[Any, list[LoadedRows]] = {}

    def report(module: Any, call: Any) -> None:
        """A fused module's call is split into one for each of its layers."""
        for rows in layers_of[module]:
            if not ((module in absorbed or recorder.is_first_call(rows.name)) and call):
                continue
            if not isinstance(call, LinearCall):
                recorder.add(rows.name, call)
            elif len(rows.columns):
                own = replace(
                    call, output=call.output[:, rows.columns], out_indices=rows.out_indices
                )
                recorder.add_layer(rows.name, own)

    def find_names(layers: Sequence[FloatLayer]) -> None:
        others = [each for each in layers if each.layer.kind != "head"]
        layers_of.update(find_float_layers(model, list(layers_of), others))
        owners = {rows.name: module for module, own in layers_of.items() for rows in own}
        runners = (module for module in model.modules() if isinstance(module, MoERunner))
        owners |= {each.layer_name: each.routed_experts for each in runners}
        kernels = {name: kernel_of(module) for name, module in owners.items()}
        recorder.recording.kernels.update({name: x for name, x in kernels.items() if x})

    for module in model.modules():
        if isinstance(module, Attention):
            check_attention(module)
        if is_embedding(module):
            watch_embedding(module, partial(report, module))
        elif isinstance(module, LinearBase | nn.Linear):
            keep_input_unquantized(module)
            _watch_linear(module, partial(report, module), absorbed=module in absorbed)
        else:
            continue
        layers_of[module] = []
    attach_head(recorder)
    recorder.after_workload += [partial(call_once, layer) for layer in absorbed]
    recorder.on_float_layers.append(find_names)
