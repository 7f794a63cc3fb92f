"""What the recorder of each kind of site works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...lockstep.recording import Recording, Step
from ...lockstep.spill import SpillFile
from ...utils.nested import map_tensors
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
    # A draft model may share the embedding and the head, and call them after the step's logits.
    step_is_over: bool = False
    # These run after the last request of each workload, and of the last workload.
    after_workload: list[Callable[[], None]] = field(default_factory=list)
    finishers: list[Callable[[], None]] = field(default_factory=list)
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
        return self._spilled[tensor]

    def add(self, site: str, call: Any) -> None:
        """The call's tensors must have come from `observe`."""
        if not self.step_is_over:
            self.step.calls[site] = map_tensors(self._spill, call)


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make one object's method call `wrapper(method, *args, **kwargs)` in its place."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
