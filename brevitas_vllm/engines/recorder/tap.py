"""Observes a module's input and output from inside a model that torch.compile may trace."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...vllm_utils.observing import observe

_REPORTS: list[Callable[[Tensor, Tensor], None]] = []


# The model goes on with the result, since the compiler would drop an operator whose result is
# unused. It cannot fuse anything across this one.
@torch.library.custom_op("brevitas_vllm::tap", mutates_args=())
def _opaque(x: Tensor, output: Tensor, index: int) -> Tensor:
    observe(_REPORTS[index], x, output)
    return output.clone()


@_opaque.register_fake
def _(x: Tensor, output: Tensor, index: int) -> Tensor:
    return torch.empty_like(output)


class Tap:
    def __init__(self, report: Callable[[Tensor, Tensor], None]) -> None:
        self._index = len(_REPORTS)
        _REPORTS.append(report)

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        """Returns the output to go on with."""
        if torch.compiler.is_compiling():
            tapped: Tensor = _opaque(x, output, self._index)
            return tapped
        observe(_REPORTS[self._index], x, output)
        return output
