"""Gets values out of a running model, also out of the replay of a CUDA graph.

No Python runs when a graph is replayed. So while a graph is being captured, `observe` adds a copy
into a static buffer to the graph, and the buffers are read after each replay.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..utils.nested import map_tensors


@dataclass
class _Observer:
    # It is off outside the workloads, as when vLLM profiles the model or warms it up.
    active: bool = False
    # While a graph is being captured, these are the reports to make after each of its replays.
    captured: list[Callable[[], None]] | None = None
    # All graphs share these, since they are read straight after a replay.
    buffers: list[Tensor] = field(default_factory=list)
    buffers_used: int = 0

    def copy_to_buffer(self, tensor: Tensor) -> Tensor:
        index, self.buffers_used = self.buffers_used, self.buffers_used + 1
        fitting = self.buffers[index : index + 1]
        if not fitting or len(fitting[0]) < tensor.nbytes or fitting[0].device != tensor.device:
            self.buffers[index : index + 1] = [tensor.new_empty(tensor.nbytes, dtype=torch.uint8)]
        buffer = self.buffers[index][: tensor.nbytes]
        return buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor)


OBSERVER = _Observer()


def _report_copies(report: Callable[..., None], values: tuple[Any, ...]) -> None:
    report(*map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), values))


def observe(report: Callable[..., None], *values: Any) -> None:
    """Call `report` with CPU copies of the values, as they are at this point of the forward pass.

    In a graph, the call comes after each replay. Reports are always made in the model's order.
    """
    if OBSERVER.captured is not None:
        buffers = map_tensors(OBSERVER.copy_to_buffer, values)
        OBSERVER.captured.append(partial(_report_copies, report, buffers))
    elif OBSERVER.active:
        _report_copies(report, values)


def observe_graphs(graph_class: Any) -> None:
    """Make `observe` work in the graphs of this class, which is like `torch.cuda.CUDAGraph`."""
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        graph.brevitas_reports = OBSERVER.captured = []
        OBSERVER.buffers_used = 0

    def capture_end(graph: Any) -> None:
        OBSERVER.captured = None
        end(graph)

    def replay_and_report(graph: Any) -> None:
        replay(graph)
        for report in getattr(graph, "brevitas_reports", ()) if OBSERVER.active else ():
            report()

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
    graph_class.replay = replay_and_report
