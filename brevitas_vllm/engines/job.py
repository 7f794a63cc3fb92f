"""What is asked of an engine, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from ..checkpoint.schema import Layer
from ..lockstep.recordings.engine_run import EngineRun
from ..lockstep.recordings.requests import Request
from ..lockstep.recordings.sampling import RowSampling
from ..lockstep.workloads.base import EngineFacts, Plan

# A worker must know what to record before it compiles the model, so this goes in a variable.
RECORDED_VARIABLE = "_BREVITAS_VLLM_RECORDED"
# The sites of a Brevitas checkpoint, those of a float one, or nothing inside the model.
Recorded = Literal["quantized", "float", "logits"]
# For `replay`: the path of the failure file, and the site that the op's output is recorded as.
REPLAYED_VARIABLE, REPLAYED = "_BREVITAS_VLLM_REPLAYED", "replayed"
# It is called in the engine server, so it must be a function that pickle can name.
Planner = Callable[[EngineFacts], Plan | str]


def _given(plan: Plan, facts: EngineFacts) -> Plan:
    return plan


def just(*requests: Request, step_tokens: Sequence[int] = ()) -> dict[str, Planner]:
    """The workloads of a job that only runs these requests. Its one run is named ""."""
    return {"": partial(_given, Plan(requests, step_tokens))}


@dataclass(frozen=True)
class Platform:
    name: str
    chosen_for_lack_of_another: bool
    vllm_version: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    devices: int | None  # It is None if ranks need no device of their own, as on a CPU.
    # For each name of vLLM's kernels that serves no int8 linear layer on this device, why not.
    lacking_kernels: Mapping[str, str]

    def __str__(self) -> str:
        why = ", because vLLM found no platform here" if self.chosen_for_lack_of_another else ""
        return f"vLLM {self.vllm_version} on {self.name}{why}"


@dataclass(frozen=True)
class FloatLayer:
    """A layer of a float checkpoint, for the recorder to find in vLLM's model."""

    layer: Layer
    transposed: bool  # A `Conv1D` stores its weight as [in_features, out_features].


@dataclass(frozen=True)
class ConfigFile:
    """A YAML file for `vllm serve --config`."""

    path: str


@dataclass(frozen=True)
class ConfigFacts:
    # Those of its engine arguments that the caller can use without importing vLLM.
    simple_args: Mapping[str, Any]
    names: Sequence[str]  # of all its engine arguments
    ignored: Sequence[str]  # its other options, such as those of the HTTP server
    model: str | None = None
    adapters: Sequence[str] = ()  # the paths in `lora-modules`


@dataclass(frozen=True)
class Scale:
    """What the comparison can afford of an engine's limits."""

    positions: int  # the most tokens that a workload may put into one request or one step
    # The most of an accelerator's memory that the engine may take, since the reference needs some.
    memory_share: float = 1.0


@dataclass(frozen=True)
class Job:
    """One engine start, and the workloads that it runs."""

    folder: str
    dtype: str
    tp: int
    workloads: Mapping[str, Planner]
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    config: ConfigFile | None = None  # `engine_args` override it.
    has_image: bool = False
    banned_tokens: Sequence[int] = ()
    quantized: bool = True  # whether the checkpoint is Brevitas', and not a float one
    only_logits: bool = False  # whether nothing inside the model is recorded
    float_layers: Sequence[FloatLayer] = ()
    sampling: RowSampling | None = None  # Without it, every row is recorded.
    # With this, the engine has the limits that `vllm serve` would give it, and not small ones.
    scale: Scale | None = None
    # It is given the started `vllm.LLM` before any workload. Pickle must be able to name it.
    script: Callable[[Any], Any] | None = None

    @property
    def recorded(self) -> Recorded:
        return "logits" if self.only_logits else "quantized" if self.quantized else "float"


@dataclass(frozen=True)
class Progress:
    """The engine server may send any number of these before its answer."""

    text: str


@dataclass(frozen=True)
class RecordedWorkload:
    """The engine server sends this, and waits for the caller before it runs the next workload."""

    name: str
    facts: EngineFacts
    requests: Mapping[str, Request]  # with their answers, by the scheduler's ids
    # For each rank, its recording and the file that has the tensors. The caller takes that over.
    recordings: Sequence[tuple[bytes, str]]


@dataclass(frozen=True)
class JobResult:
    facts: EngineFacts
    left_out: Mapping[str, str]  # why each workload that did not run could not
    script_result: Any = None
    runs: Mapping[str, EngineRun] = field(default_factory=dict)
