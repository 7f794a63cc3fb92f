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
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...numerics.bounds import sum_in_float32
from ...numerics.sharding import Shard
from ...vllm_utils.observing import observe
from ...vllm_utils.tracing import LinearCall
from .base import RankRecorder, wrap_method
from .embedding import is_embedding, watch_embedding
from .float_names import LoadedRows, find_float_layers
from .linear import absorbed_layers, call_once, defers_bias
from .tap import Tap

# The head has a name of its own only once the engine server has sent the layers.
_HEAD = "the head"


@dataclass(frozen=True)
class _UnnamedCall:
    module: Any
    call: Any  # It is None if the call cannot be compared.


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
        torch.arange(0),  # `_named` fills this in.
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


def _named(
    recorder: RankRecorder, calls: Mapping[str, Any], layers_of: Mapping[Any, list[LoadedRows]]
) -> Iterator[tuple[str, Any]]:
    """A step's calls, with each call of a fused module split into one for each of its layers."""
    for name, entry in calls.items():
        if name == _HEAD:
            layers = (each.layer for each in recorder.float_layers)
            yield from ((layer.name, entry) for layer in layers if layer.kind == "head")
        elif not isinstance(entry, _UnnamedCall):
            yield name, entry
        elif call := entry.call:
            for rows in layers_of[entry.module]:
                if not isinstance(call, LinearCall):
                    yield rows.name, call
                elif len(rows.columns):
                    spilled: Any = call.output
                    output: Any = recorder.file.take_columns(spilled, rows.columns)
                    yield rows.name, replace(call, output=output, out_indices=rows.out_indices)


def attach(recorder: RankRecorder) -> None:
    # The bounds assume this, and in a quantized engine the plugin has set it.
    sum_in_float32()
    model, absorbed, watched = recorder.model, absorbed_layers(recorder.model), []

    def keep(path: str, module: Any, call: Any) -> None:
        # A layer that runs twice in a step has two rows for a token, which lockstep cannot follow.
        key = f"module {path}"
        twice = key in recorder.step.calls and module not in absorbed
        recorder.add(key, _UnnamedCall(module, None if twice else call))

    for path, module in model.named_modules():
        if isinstance(module, VocabParallelEmbedding):
            _watch_head(module, partial(recorder.add, _HEAD))
        if is_embedding(module):
            watch_embedding(module, partial(keep, path, module))
        elif isinstance(module, LinearBase | nn.Linear):
            _watch_linear(module, partial(keep, path, module), absorbed=module in absorbed)
        else:
            continue
        watched.append(module)

    def name_calls() -> None:
        others = [each for each in recorder.float_layers if each.layer.kind != "head"]
        layers_of = find_float_layers(model, watched, others)
        for step in (step for recording in recorder.recordings for step in recording.steps):
            step.calls = dict(_named(recorder, step.calls, layers_of))

    recorder.after_workload += [partial(call_once, layer) for layer in absorbed]
    recorder.finishers.append(name_calls)
