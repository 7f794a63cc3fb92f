"""Compares the ops of a failed segment one by one, to name the one that is wrong.

Each op is given the engine's own input. A norm, an activation and the rotary frequencies are the
reference's, so a weight that vLLM has loaded wrongly shows here too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from ..models.names import block_of
from ..numerics.bounds import compare_relative, segment_bound
from .engine_run import EngineRun
from .failure_file import FailedOp
from .findings import Finding
from .reference import Reference
from .segment_model import SegmentModel

_ACTIVATIONS: Any = nn.GELU, *(x[0] if isinstance(x, tuple) else x for x in ACT2CLS.values())


@dataclass(frozen=True)
class OpCall:
    kind: str
    name: str  # the module's path in vLLM's model
    settings: Mapping[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class _Expected:
    """What the reference makes of an op's inputs, and what else `replay` needs to build the op."""

    output: Tensor
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]


def op_output(kind: str, outputs: Sequence[Tensor]) -> Tensor:
    """As [rows, features]. A norm also returns the residual, which the next norm checks."""
    rows = [x.flatten(1) if kind == "rotary embedding" else x.flatten(0, -2) for x in outputs]
    return torch.cat(rows if kind == "rotary embedding" else rows[:1], dim=1)


def _in_block(model: Any, block: int) -> Iterator[tuple[str, Any]]:
    return ((path, each) for path, each in model.named_modules() if block_of(f"{path}.") == block)


def _norm(model: Any, block: int, calls: Sequence[OpCall], dtype: torch.dtype) -> _Expected | None:
    call = calls[0]
    x, name = torch.stack(call.inputs).double().sum(0), call.name.rpartition(".")[2]
    norms = [each for path, each in _in_block(model, block) if path.rpartition(".")[2] == name]
    if len(norms) != 1 or getattr(norms[0], "weight", x).shape != x.shape[-1:]:
        return None
    return _Expected(norms[0](x.to(dtype)).flatten(0, -2), dict(norms[0].named_parameters()), {})


def _activation(
    model: Any, block: int, calls: Sequence[OpCall], dtype: torch.dtype
) -> _Expected | None:
    modules = (each for path, each in _in_block(model, block) if ".experts" not in path)
    function = next((each for each in modules if isinstance(each, _ACTIVATIONS)), None)
    x, width = calls[0].inputs[0].flatten(0, -2).to(dtype), calls[0].outputs[0].shape[-1]
    if function is None:
        return None
    gate, up = x[:, :width], x[:, width:]
    return _Expected(function(gate) * up if up.numel() else function(gate), {}, {})


def _rotary(
    model: Any, block: int, calls: Sequence[OpCall], dtype: torch.dtype
) -> _Expected | None:
    (positions, *heads), settings = calls[0].inputs, calls[0].settings
    config = model.config.get_text_config()
    parameters, prefix = getattr(config, "rope_parameters", None) or {}, ""
    if (types := getattr(config, "layer_types", None)) and types[block] in parameters:
        parameters, prefix = parameters[types[block]], f"{types[block]}_"
    owners = [each for each in model.modules() if hasattr(each, f"{prefix}inv_freq")]
    size = settings["rotary_dim"]
    # With images, positions have several axes, and the tower has frequencies of its own.
    if len(owners) != 1 or positions.shape[1] != 1:
        return None
    frequencies = getattr(owners[0], f"{prefix}inv_freq")
    if 2 * len(frequencies) != size:
        return None
    angles = (positions * frequencies)[:, None]
    scale = getattr(owners[0], f"{prefix}attention_scaling", 1.0)
    cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
    first, second = slice(0, size, 2), slice(1, size, 2)
    if settings["is_neox_style"]:
        first, second = slice(0, size // 2), slice(size // 2, size)
    rotated = [x.reshape(len(x), -1, settings["head_size"]).to(dtype, copy=True) for x in heads]
    for x in rotated:
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    built = {"rope_parameters": parameters, "max_position": config.max_position_embeddings}
    return _Expected(op_output(calls[0].kind, rotated), {}, built)


def _all_reduce(model: Any, block: int, calls: Sequence[OpCall], dtype: torch.dtype) -> _Expected:
    parts = [call.inputs[0].flatten(0, -2).to(dtype) for call in calls]
    return _Expected(sum(parts[1:], parts[0]), {}, {})


# Each is given the reference, the block, the calls and the dtype to compute in. There is one call,
# except for a collective, which has that of each rank.
_OPS: dict[str, Callable[[Any, int, Sequence[OpCall], torch.dtype], _Expected | None]] = {
    "norm": _norm,
    "rotary embedding": _rotary,
    "activation": _activation,
    "all-reduce": _all_reduce,
}


def _ops_before(calls: Mapping[str, Any], finding: Finding) -> Iterator[tuple[str, int]]:
    """The key and the block of each op from the previous block's last site up to the failed one."""
    names = list(calls)
    names = names[: names.index(finding.site)] if finding.site in calls else names
    numbered = [name for name in names if not isinstance(calls[name], OpCall) and "." in name]
    # A site outside the blocks, such as the head, comes after all of them.
    failed = block_of(finding.site) if any(map(str.isdigit, finding.site.split("."))) else None
    earlier = [name for name in numbered if failed is None or block_of(name) < failed]
    block = 0
    for name in names[names.index(earlier[-1]) if earlier else 0 :]:
        if isinstance(call := calls[name], OpCall):
            # All blocks share one rotary embedding, so its path does not tell the block.
            block = block_of(call.name) if call.kind in ("norm", "activation") else block
            yield name, block


def _all_reduces(calls: Mapping[str, Any]) -> list[OpCall]:
    """The ranks of a group make these in the same order, although their other calls may differ."""
    return [call for call in calls.values() if getattr(call, "kind", None) == "all-reduce"]


def _one_row(op: FailedOp, call: OpCall, calls: Sequence[OpCall], row: int) -> FailedOp:
    tensors = [each.inputs[0] for each in calls] if call.kind == "all-reduce" else call.inputs
    if call.kind != "rotary embedding":
        tensors = [x.flatten(0, -2) for x in tensors]
    return replace(
        op,
        settings={**op.settings, "step_size": len(op.engine_output), "row": row},
        inputs={**op.inputs, **{str(index): x[[row]] for index, x in enumerate(tensors)}},
        engine_output=op.engine_output[[row]],
        expected_output=op.expected_output[[row]],
    )


@torch.no_grad()
def find_failed_op(
    reference: Reference, run: EngineRun, finding: Finding
) -> tuple[FailedOp | None, int]:
    """The first op of the finding's segment that fails alone, and how many passed before it.

    `run` is the finding's workload again, with the ops of its step.
    """
    dtype, rank = reference.model.dtype, finding.ranks[0]
    by_rank = [each.steps[finding.step].calls for each in run.recordings]
    rounded_model = SegmentModel(reference, reference.layers)
    precise_model = SegmentModel(reference, reference.layers, float64=True)
    passed = 0
    for key, block in _ops_before(by_rank[rank], finding):
        call = by_rank[rank][key]
        calls = [call]
        if call.kind == "all-reduce":
            first = rank - rank % call.settings["ranks"]
            index = [each is call for each in _all_reduces(by_rank[rank])].index(True)
            calls = [
                _all_reduces(each)[index] for each in by_rank[first:][: call.settings["ranks"]]
            ]
        rounded = _OPS[call.kind](rounded_model.model, block, calls, dtype)
        with precise_model.running(lambda _, x: x):
            precise = _OPS[call.kind](precise_model.model, block, calls, torch.float64)
        if rounded is None or precise is None:
            continue
        actual, bound = (
            op_output(call.kind, call.outputs),
            segment_bound(rounded.output, precise.output),
        )
        distance = compare_relative(actual, precise.output, bound)
        if distance.ok:
            passed += 1
            continue
        assert distance.by_row is not None
        settings = {**call.settings, **rounded.settings, "rank": rank % len(calls)}
        name = f"the {call.kind} {call.name}"
        if call.kind == "rotary embedding":
            name = f"the rotary embedding of block {block}"
        op = FailedOp(
            call.kind, settings, rounded.tensors, actual, precise.output, bound, None, name
        )
        return _one_row(op, call, calls, int(distance.by_row.argmax())), passed
    return None, passed
