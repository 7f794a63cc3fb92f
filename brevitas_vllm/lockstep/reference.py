"""The model that an engine is held to, and its float parts run on their own."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..errors import RefusedError
from ..format.schema import Layer
from ..numerics.linear import Evaluation, Given

Evaluate = Callable[[Tensor, Given | None], Evaluation]


@dataclass(frozen=True)
class Reference:
    """`evaluator(name, device)` gives the function that evaluates one of the `layers`."""

    description: str
    model: nn.Module
    layers: Mapping[str, Layer]
    evaluator: Callable[[str, torch.device], Evaluate]
    # Buffers, by name, to use in place of the model's own. The description says why.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)


class _StandIn(nn.Module):
    """Takes a quantized layer's place, and leaves the answer to a function."""

    def __init__(self, name: str, answer: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._name, self._answer = name, answer

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x[..., None]  # an embedding's token ids
        output = self._answer(self._name, x.reshape(-1, x.shape[-1]))
        return output.to(x.device, copy=True).view(*x.shape[:-1], -1)


class _StayInFloat64(TorchFunctionMode):
    """transformers casts to float32 inside norms and softmax, meaning to gain precision."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _run_anywhere(module: Any) -> None:
    """Undo what ties a module to a GPU or to 16 bits."""
    if "_hf_hook" in vars(module):  # accelerate's, which moves the inputs
        vars(module).pop("forward", None)
    if isinstance(module, PreTrainedModel):
        module.config._experts_implementation = "eager"
        if module.config._attn_implementation != "sdpa":
            module.config._attn_implementation = "eager"


class Skeleton:
    """A reference's float parts on the CPU, with a function in the quantized layers' place.

    The reference itself is not touched, and shares its tensors where they need no conversion.
    """

    def __init__(self, reference: Reference, *, float64: bool = False) -> None:
        self._float64 = float64
        model = reference.model
        substitutes: dict[int, Any] = {
            id(model.get_submodule(name)): _StandIn(name, lambda name, x: self._answer(name, x))
            for name in reference.layers
        }
        inside = tuple(f"{name}." for name in reference.layers)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not name.startswith(inside):
                dtype = torch.float64 if float64 and tensor.is_floating_point() else None
                moved = reference.buffers.get(name, tensor).detach().to("cpu", dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                substitutes[id(tensor)] = nn.Parameter(moved, False) if is_parameter else moved
        self._model: Any = copy.deepcopy(model, substitutes).eval()
        for module in self._model.modules():
            _run_anywhere(module)

    @torch.no_grad()
    def logits(self, tokens: list[int], answer: Callable[[str, Tensor], Tensor]) -> Tensor:
        """Run one sequence. `answer(layer, input)` supplies each quantized layer's output."""
        self._answer = answer
        try:
            with _StayInFloat64() if self._float64 else contextlib.nullcontext():
                output = self._model(input_ids=torch.tensor([tokens]), use_cache=False)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise RefusedError(
                f"A {type(self._model).__name__} cannot be compared layer by layer, so nothing can "
                f"be proven about it ({error}). Leave in float any layer that the model does not "
                "simply call."
            ) from error
        logits: Tensor = output.logits[0]
        return logits
