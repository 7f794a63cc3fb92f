"""How much the model's output depends on each row and column of each weight.

A change d in a layer's output adds (g . d)^2 / 2 to the KL divergence, on average, where g is the
random Fisher gradient there. The changes for different tokens count as independent, since GPTQ
corrects most of what they have in common.
"""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...models.architectures import head_of
from ...numerics.fisher import random_fisher_gradient
from ...numerics.widening import linear_with
from ...utils.memory import release_freed_memory
from ...utils.progress import progress_bar
from .layers import FloatLayers
from .passes import replacing_forwards


@dataclass
class WeightSensitivity:
    """Errors e in a weight add about sum(rows[i] * columns[j] * e[i, j]^2) / sum(rows)."""

    rows: Tensor
    columns: Tensor

    def add(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = (
            each.flatten(0, -2).float().square().nan_to_num(0, 0) for each in (x, gradient)
        )
        self.rows += x.sum(1) @ gradient
        self.columns += gradient.sum(1) @ x


class _Linear(torch.autograd.Function):
    """Reads its weight again for the backward pass, where torch's own would keep it."""

    @staticmethod
    def forward(
        ctx: Any,
        layers: FloatLayers,
        name: str,
        found: WeightSensitivity | None,
        _: Tensor,
        x: Tensor,
    ) -> Tensor:
        ctx.layers, ctx.name, ctx.found = layers, name, found
        ctx.save_for_backward(x)
        # A model may change this in place, which autograd forbids for a view.
        return layers.forward(name)(x).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.found:
            ctx.found.add(*ctx.saved_tensors, gradient)
        release_freed_memory()
        return None, None, None, None, linear_with(ctx.layers.weight(ctx.name).T)(gradient)


@contextmanager
def _saving_activations_in(folder: Path) -> Iterator[None]:
    """Those of all blocks wait for the backward pass, and would take memory for each block."""
    numbers = count()

    def save(tensor: Tensor) -> Path:
        torch.save(tensor.detach(), file := Path(scratch, str(next(numbers))))
        return file

    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        torch.autograd.graph.saved_tensors_hooks(save, torch.load),
    ):
        yield


def sensitivities(
    layers: FloatLayers, names: Collection[str], samples: Sequence[list[int]], work: Path
) -> dict[str, WeightSensitivity]:
    model, device, generator = layers.model, layers.device, torch.Generator().manual_seed(0)
    shapes = {name: model.get_submodule(name).weight.shape for name in names}
    found = {
        name: WeightSensitivity(*(torch.zeros(size, device=device) for size in shape))
        for name, shape in shapes.items()
    }
    # Each layer takes this as an input, so its gradient needs theirs, and that of no parameter.
    anchor = torch.zeros((), requires_grad=True)
    head = head_of(model)
    forwards = {
        name: partial(_Linear.apply, layers, name, found.get(name), anchor)
        for name, module in model.named_modules()
        if name in found or (module is head and type(head) is nn.Linear)
    }
    with replacing_forwards(model, forwards), torch.enable_grad():
        for ids in progress_bar(samples, "Weighing layers", "sample"):
            with _saving_activations_in(work):
                logits = model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits
                gradient = random_fisher_gradient(logits, generator)
                torch.autograd.grad(logits, anchor, gradient, allow_unused=True)
    return found
