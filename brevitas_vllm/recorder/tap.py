"""Observes a module's input and output from inside a model that torch.compile may trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import LayerNameType

from ..vllm_compat.layer_names import encode_layer_name, resolve_layer_name
from ..vllm_utils.observing import observe

_REPORTS: dict[str, Callable[[Tensor, Tensor], None]] = {}


# The model goes on with the result, since the compiler would drop an operator whose result is
# unused. It cannot fuse anything across this one.
@torch.library.custom_op("brevitas_vllm::tap", mutates_args=())
def _opaque(x: Tensor, output: Tensor, key: LayerNameType) -> Tensor:
    observe(_REPORTS[resolve_layer_name(key)], x, output)
    return output.clone()


@_opaque.register_fake
def _(x: Tensor, output: Tensor, key: Any) -> Tensor:
    return torch.empty_like(output)


class Tap:
    def __init__(self, report: Callable[[Tensor, Tensor], None]) -> None:
        self._key = str(len(_REPORTS))
        _REPORTS[self._key] = report

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        """Returns the output to go on with."""
        if torch.compiler.is_compiling():
            tapped: Tensor = _opaque(x, output, encode_layer_name(self._key))
            return tapped
        observe(_REPORTS[self._key], x, output)
        return output
