"""Records the linear layers, the head and the embedding of a float checkpoint.

It sees each module only from outside, so it works for any class that a back end puts there. Calls
are first kept under the module's path, and get their checkpoint names at the end of the run.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...numerics.bounds import sum_in_float32
from ...numerics.sharding import Shard
from ...vllm_utils.tracing import LinearCall, snapshot
from .base import RankRecorder, wrap_method
from .embedding import is_embedding, watch_embedding
from .float_names import LoadedRows, find_float_layers
from .linear import absorbed_layers, call_once, defers_bias


@dataclass(frozen=True)
class _UnnamedCall:
    module: Any
    call: Any  # It is None if the call cannot be compared.


def _as_rows(tensor: Tensor) -> Tensor:
    return snapshot(tensor.reshape(-1, tensor.shape[-1]))


def _linear_call(layer: Any, x: Tensor, output: Tensor) -> LinearCall | None:
    """What this rank computed, or None if the layer also moves tokens between ranks."""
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
        torch.arange(outputs),
        all_reduced=shard.ranks > 1 and layer.reduce_results,
        bias_deferred=defers_bias(layer),
    )


def _watch_linear(layer: Any, on_call: Callable[[Any], None], *, absorbed: bool) -> None:
    def forward(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = _as_rows(next(iter((*args, *kwargs.values()))))
        result = compute(*args, **kwargs)
        call = _linear_call(layer, x, _as_rows(result[0] if isinstance(result, tuple) else result))
        on_call(call and replace(call, absorbed=absorbed))
        return result

    wrap_method(layer, "forward", forward)


def _watch_head(layer: Any, on_call: Callable[[LinearCall], None]) -> None:
    """vLLM does not call a head. It calls the head's method, which a tied embedding also has."""
    indices = layer.shard_indices
    out_indices = torch.arange(indices.org_vocab_start_index, indices.org_vocab_end_index)

    def apply(compute: Callable[..., Tensor], head: Any, x: Tensor, *args: Any, **kw: Any) -> Any:
        output = compute(head, x, *args, **kw)
        unpadded = _as_rows(output)[:, : len(out_indices)]
        on_call(LinearCall(_as_rows(x), Shard(x.shape[-1]), unpadded, out_indices))
        return output

    wrap_method(layer.quant_method, "apply", apply)


def _named(
    calls: Mapping[str, Any], layers_of: Mapping[Any, list[LoadedRows]]
) -> Iterator[tuple[str, Any]]:
    """A step's calls, with each call of a fused module split into one for each of its layers."""
    for name, entry in calls.items():
        if not isinstance(entry, _UnnamedCall):
            yield name, entry
            continue
        for rows in layers_of[entry.module] if entry.call else ():
            call = entry.call
            if isinstance(call, LinearCall):
                output = call.output[:, rows.columns]
                call = replace(call, output=output, out_indices=rows.out_indices)
            yield rows.name, call


def attach(recorder: RankRecorder) -> None:
    if not (recorder.float_layers and recorder.eager):
        return
    # The bounds assume this, and in a quantized engine the plugin has set it.
    sum_in_float32()
    model, steps = recorder.model, recorder.recording.steps
    heads = [each.layer.name for each in recorder.float_layers if each.layer.kind == "head"]
    absorbed, watched = absorbed_layers(model), []

    def keep(path: str, module: Any, call: Any) -> None:
        # A layer that runs twice in a step has two rows for a token, which lockstep cannot follow.
        key = f"module {path}"
        recorder.add(key, _UnnamedCall(module, None if key in steps[-1].calls else call))

    for path, module in model.named_modules():
        if heads and isinstance(module, VocabParallelEmbedding):
            _watch_head(module, partial(recorder.add, heads[0]))
        if is_embedding(module):
            watch_embedding(module, partial(keep, path, module))
        elif isinstance(module, LinearBase | nn.Linear):
            _watch_linear(module, partial(keep, path, module), absorbed=module in absorbed)
        else:
            continue
        watched.append(module)

    def name_calls() -> None:
        for layer in absorbed:
            steps[-1].calls.pop(f"module {layer.prefix}", None)
            call_once(layer)
        others = [each for each in recorder.float_layers if each.layer.kind != "head"]
        layers_of = find_float_layers(model, watched, others)
        for step in steps:
            step.calls = dict(_named(step.calls, layers_of))

    recorder.finishers.append(name_calls)
