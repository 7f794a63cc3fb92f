"""What the recorder of each kind of site works with."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..engines.heartbeat import beat
from ..engines.job import FloatLayer
from ..lockstep.recordings.digests import row_digests
from ..lockstep.recordings.recording import Recording, Step
from ..lockstep.recordings.rows import take_rows
from ..lockstep.recordings.sampling import ROWS_PER_STEP, RowSampling, Sample
from ..lockstep.recordings.spill import Spilled, SpillFile
from ..models.names import expert_of
from ..numerics.bounds import relative_error
from ..utils.nested import map_tensors
from ..vllm_utils.tracing import LinearCall

# One op's output is the next one's input, and a fused layer's input is that of each of its parts.
_RECENT_TENSORS = 6


@dataclass
class RankRecorder:
    """One rank's model, and the recording that is being made of it.

    The tensors of any call must have come from `observe`.
    """

    model: Any
    hidden_size: int
    recording: Recording = field(default_factory=Recording)
    file: SpillFile = field(default_factory=SpillFile)
    sampling: RowSampling | None = None
    keeps_digests: bool = False  # of the rows that `sampling` leaves out
    # Each is given the checkpoint's float layers, once the engine has started.
    on_float_layers: list[Callable[[Sequence[FloatLayer]], None]] = field(default_factory=list)
    after_workload: list[Callable[[], None]] = field(default_factory=list)
    # These describe the step that is running.
    tokens: int = 0
    topk_ids: Tensor | None = None  # of the latest router
    # These two are kept whole in a large model, to check the wiring of the next op.
    latest_output: Tensor | None = None
    stream: Tensor | None = None  # the input of the latest norm of the residual stream
    hidden_states: Any = None  # what the model returned, if the model runner shows that
    # A draft model may share the embedding and the head, and call them after the step's logits.
    step_is_over: bool = False
    _called: set[str] = field(default_factory=set)
    _recent: deque[tuple[Tensor, Spilled]] = field(
        default_factory=lambda: deque(maxlen=_RECENT_TENSORS)
    )

    @property
    def step(self) -> Step:
        return self.recording.steps[-1]

    def begin_workload(self) -> None:
        self.recording = replace(self.recording, steps=[], probes={})
        self._recent.clear()

    def begin_step(self, tokens: int) -> Step:
        self.recording.steps.append(Step())
        self.tokens, self.step_is_over, self._called = tokens, False, set()
        self.latest_output = self.stream = None
        return self.step

    def _spill(self, tensor: Tensor) -> Any:
        if tensor.ndim < 2:  # It has no row for each token.
            return tensor
        for earlier, spilled in self._recent:
            if earlier.dtype == tensor.dtype and torch.equal(earlier, tensor):
                return spilled
        self._recent.append((tensor, self.file.append(tensor)))
        return self._recent[-1][1]

    def spilled(self, value: Any) -> Any:
        return map_tensors(self._spill, value)

    def is_first_call(self, site: str) -> bool:
        """A module that runs twice in a step has two rows for a token, and so is no site."""
        if site in self._called and not self.step_is_over:
            self.step.calls.pop(site, None)
            self.step.samples.pop(site, None)
            return False
        self._called.add(site)
        return not self.step_is_over

    def add(self, site: str, call: Any, sample: Sample | None = None) -> None:
        """With a `sample`, only its rows of the call are kept."""
        beat()
        if self.step_is_over:
            return
        self.step.calls[site] = self.spilled(take_rows(call, sample.index) if sample else call)
        if sample:
            digests = row_digests(call) if self.keeps_digests else {}
            self.step.samples[site] = self.spilled(replace(sample, digests=digests))
        self.latest_output = call.output if sample else None

    def sample(self, rows: int) -> Sample | None:
        """For a call with this many rows, if it has one for each token, and not all are kept."""
        if not self.sampling or not ROWS_PER_STEP < self.tokens <= rows:
            return None
        return Sample(self.tokens, self.sampling.rows(len(self.recording.steps) - 1, self.tokens))

    def miswiring(self, x: Tensor, sample: Sample, *, after_stream: bool = False) -> Tensor | None:
        """See `Sample`. The reference judges the kept rows, which shows their wiring is right."""
        source, rows = self.latest_output, slice(sample.count)
        if source is None or len(source) < sample.count or source.shape[1] != x.shape[1]:
            return None
        source = source[rows]
        if after_stream and self.stream is not None and self.stream.shape[1] == x.shape[1]:
            source = source + self.stream[rows]
        is_wired = source.dtype == x.dtype and torch.equal(source[sample.index], x[sample.index])
        return relative_error(x[rows], source).float() if is_wired else None

    def _expert_sample(self, expert: int, rows: int) -> Sample | None:
        """The step's kept rows that chose the expert, and its first, in case none did."""
        if (kept := self.sample(self.tokens)) is None or self.topk_ids is None:
            return None
        routed = (self.topk_ids[: self.tokens] == expert).any(1).nonzero()[:, 0]
        if not 0 < len(routed) <= rows:
            return None
        is_kept = torch.isin(routed, kept.index) | (routed == routed[0])
        return Sample(len(routed), is_kept.nonzero()[:, 0])

    def add_layer(self, name: str, call: LinearCall) -> None:
        sampling, expert, rows = self.sampling, expert_of(name), len(call.output)
        sample = self.sample(rows) if expert is None else self._expert_sample(expert, rows)
        if not (sampling and sample) or name in sampling.whole_calls or call.absorbed:
            self.add(name, call)
            return
        call = take_rows(call, slice(sample.count))
        whole_output = call.result if name in sampling.whole_outputs else None
        sums = call.row_sums() if len(sample.index) < sample.count else None
        wiring = self.miswiring(call.input, sample) if sums and expert is None else None
        self.add(
            name, call, replace(sample, whole_output=whole_output, sums=sums, miswiring=wiring)
        )

    def add_adapters(self, name: str, adapted: Tensor) -> None:
        """For a layer whose call has been added already."""
        if self.step_is_over:
            return
        if sample := self.step.samples.get(name):
            whole = None if sample.whole_output is None else self.spilled(adapted)
            self.step.samples[name] = replace(sample, whole_output=whole)
            adapted = adapted[sample.index]
        self.step.calls[name] = replace(self.step.calls[name], adapted=self.spilled(adapted))


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make one object's method call `wrapper(method, *args, **kwargs)` in its place."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
