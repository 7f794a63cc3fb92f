"""What the recorder of each kind of site works with."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...lockstep.recording import Recording, Step
from ...lockstep.spill import SpillFile
from ...utils.nested import map_tensors
from ...utils.temporary_disk import check_room
from ..heartbeat import beat
from ..job import FloatLayer


@dataclass
class RankRecorder:
    """One rank's model, and the recordings that are being made of it."""

    model: Any
    recordings: list[Recording] = field(default_factory=list)  # one for each workload
    file: SpillFile = field(default_factory=SpillFile)
    float_layers: Sequence[FloatLayer] = ()
    kernels: dict[str, str] = field(default_factory=dict)
    weight_bytes: int = 0
    attention_layers: int = 0
    # A draft model may share the embedding and the head, and call them after the step's logits.
    step_is_over: bool = False
    # These run after the last request of each workload, and of the last workload.
    after_workload: list[Callable[[], None]] = field(default_factory=list)
    finishers: list[Callable[[], None]] = field(default_factory=list)
    # At least this many tokens will be recorded. It is 0 once the room for them has been checked.
    tokens_to_come: int = 0
    _bytes_by_rows: Counter[int] = field(default_factory=Counter)
    # The layers in a fused one have the same input, which is written only once.
    _spilled: Any = field(default_factory=WeakIdKeyDictionary)

    @property
    def step(self) -> Step:
        return self.recordings[-1].steps[-1]

    def _spill(self, tensor: Tensor) -> Any:
        if tensor.ndim < 2:  # It has no row for each token.
            return tensor
        if tensor not in self._spilled:
            self._spilled[tensor] = self.file.append(tensor)
            self._bytes_by_rows[len(tensor)] += tensor.nbytes
        return self._spilled[tensor]

    def add(self, site: str, call: Any) -> None:
        """The call's tensors must have come from `observe`."""
        beat()
        if not self.step_is_over:
            self.step.calls[site] = map_tensors(self._spill, call)

    def check_room(self, tokens: int, requests: int, ranks: int) -> None:
        """After a step, refuses if the other tokens cannot fit on a disk that `ranks` share."""
        # Logits have a row for each request, so only a step with more tokens shows a token's cost.
        if self.tokens_to_come and tokens > requests:
            left = self.tokens_to_come - tokens
            needed = ranks * left * self._bytes_by_rows[tokens] // tokens
            self.tokens_to_come = 0
            check_room(needed, "the recordings of these workloads need at least")
        self.tokens_to_come = max(0, self.tokens_to_come - tokens)
        self._bytes_by_rows.clear()


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make one object's method call `wrapper(method, *args, **kwargs)` in its place."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
