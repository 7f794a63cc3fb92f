"""A call of one of the engine's modules between the layers, and its file for `replay`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ...models.names import block_of
from ..failure_file import FailedOp
from ..findings import Finding
from ..ops import ROTARY
from ..recordings.engine_run import EngineRun
from ..recordings.rows import take_rows
from ..references.reference import Reference

ALL_REDUCE = "all-reduce"


@dataclass(frozen=True)
class OpCall:
    """The tensors are [tokens, features]. A fused norm also takes and returns the residual."""

    kind: str
    settings: Mapping[str, Any]  # what `replay` needs to build the op, and its `width`
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


def norm_input(call: OpCall) -> Tensor:
    """A fused norm first adds the residual, and returns that sum too."""
    return call.outputs[1] if call.outputs[1:] else call.inputs[0]


def _one_row(run: EngineRun, name: str, finding: Finding, rank: int) -> OpCall | None:
    assert finding.token
    step = run.recordings[rank].steps[finding.step]
    rows = run.rows[finding.step]
    rows = rows[step.samples[name].index] if name in step.samples else rows
    index = (rows[: len(step.calls[name].output)] == finding.token.row).nonzero()[:, 0]
    return take_rows(step.calls[name], index) if len(index) else None


def failed_call(
    run: EngineRun, name: str, finding: Finding, expected: Tensor, ranks: Sequence[int] = ()
) -> FailedOp | None:
    """For the finding's token. A collective has the inputs of all its `ranks`."""
    assert finding.token
    call = _one_row(run, name, finding, finding.ranks[0])
    if call is None or not call.settings.get("class", ranks):
        return None
    parts = filter(None, (_one_row(run, name, finding, rank) for rank in ranks))
    inputs = [each.inputs[0] for each in parts] or call.inputs
    output = int(finding.part == "keys")
    settings = {**call.settings, "step_size": finding.token.step_size, "output": output}
    settings["row"] = finding.token.row - int(run.rows[finding.step][0])
    tensors = {str(index): x for index, x in enumerate(inputs)}
    if output >= len(call.outputs):
        return None
    return FailedOp(call.kind, settings, tensors, call.outputs[output], expected, 0.0)


def _rope_settings(reference: Reference, block: int) -> dict[str, Any]:
    config = reference.model.config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    if (types := getattr(config, "layer_types", None)) and types[block] in parameters:
        parameters = parameters[types[block]]
    return {"rope_parameters": parameters, "max_position": config.max_position_embeddings}


def op_before(
    run: EngineRun, reference: Reference, finding: Finding, actual: Tensor, expected: Tensor
) -> FailedOp | None:
    """The engine's op that has given a site its wrong input, if the recorder has seen one do so."""
    calls = run.recordings[finding.ranks[0]].steps[finding.step].calls
    earlier = takewhile(lambda name: name != finding.site, calls)
    names = [name for name in earlier if getattr(calls[name], "kind", None) == finding.op]
    op = failed_call(run, names[-1], finding, expected) if names else None
    if op is None or not torch.equal(op.engine_output.nan_to_num(), actual.nan_to_num()):
        return None
    if op.op != ROTARY.name:
        return op
    rope = _rope_settings(reference, block_of(finding.site))
    # With images, positions have several axes, and only the model can make them.
    is_plain = op.inputs["0"].shape[1] == 1
    return replace(op, settings={**op.settings, **rope}) if is_plain else None
