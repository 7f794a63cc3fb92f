"""Runs all samples through an offloaded model together, and stops them at each linear layer.

Each sample's forward pass is a greenlet. So a layer's inputs from all samples are at hand while
only that layer is in memory, in one pass, and whatever the model does between its layers.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor, nn

from ...models.architectures import head_of
from ...models.experts import Experts
from ...models.names import block_of, expert_of, in_tower
from ...models.offloading import holding_small_tensors
from ...utils.memory import release_freed_memory

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Inputs:
    """Of one layer, from each sample that reached it."""

    own: list[Tensor]
    # The float model's inputs for the same tokens, if that model runs too and they are known.
    original: list[Tensor] | None

    def are(self, other: "Inputs") -> bool:
        """Whether two layers read the very same tensors, as q, k and v do."""
        return list(map(id, self.own)) == list(map(id, other.own))


@contextmanager
def replacing_forwards(model: Any, forwards: Mapping[str, Forward]) -> Iterator[None]:
    """The layers `forwards` stay offloaded, and their hooks do not run."""
    layers = [model.get_submodule(name) for name in forwards]
    own = [layer.forward for layer in layers]
    # Experts that stay in float are small, but many. A tower does not run on text.
    others = (x for name, x in model.named_modules() if in_tower(name) or ".experts." in f"{name}.")
    with holding_small_tensors(model, but=[*layers, *others]):
        try:
            for layer, forward in zip(layers, forwards.values(), strict=True):
                layer.forward = forward
            yield
        finally:
            for layer, forward in zip(layers, own, strict=True):
                layer.forward = forward


class _Run(greenlet):  # type: ignore[misc]
    """One sample's forward pass. While it is alive, it waits at `layer` with the input `x`."""

    layer: str
    x: Tensor

    def __init__(self, model: Any, ids: Tensor, sample: int, is_original: bool) -> None:
        super().__init__(partial(model, input_ids=ids, use_cache=False))
        self.sample, self.is_original = sample, is_original


def _wait_at(name: str, x: Tensor) -> Any:
    run = getcurrent()
    run.layer, run.x = name, x
    return run.parent.switch()


def _end(_: Tensor) -> Tensor:
    raise GreenletExit


def _route_alike(routing: dict[Any, Any], experts: nn.Module, args: tuple[Any, ...]) -> Any:
    """Gives both models the float one's routing, so that an expert has the same tokens in both."""
    key = experts, getcurrent().sample
    if getcurrent().is_original:
        routing[key] = args[1:]
        return args
    return args[0], *routing.pop(key, args[1:])


def _inputs(runs: Sequence[_Run]) -> Inputs:
    own, original = ([run for run in runs if run.is_original is each] for each in (False, True))
    is_paired = [(x.sample, x.x.shape) for x in own] == [(x.sample, x.x.shape) for x in original]
    return Inputs([run.x for run in own], [run.x for run in original] if is_paired else None)


@torch.no_grad()
def run_by_layer(
    model: Any,
    names: Collection[str],
    samples: Sequence[list[int]],
    device: torch.device,
    visit: Callable[[str, Inputs], Iterator[Tensor]],
    original: Callable[[str], Forward] | None = None,
) -> None:
    """`visit` gets each layer's inputs, and returns its output for each of its `own`.

    With `original`, which returns a float layer's forward, the float model runs alongside.
    """
    # Samples choose different experts, so those at a later layer must wait for the others.
    rank = {name: (block_of(name), expert_of(name) is None, at) for at, name in enumerate(names)}
    runs = [
        _Run(model, torch.tensor([ids], device=device), sample, is_original)
        for sample, ids in enumerate(samples)
        for is_original in ((True, False) if original else (False,))
    ]
    head = {module: name for name, module in model.named_modules()}[head_of(model)]
    forwards = {name: partial(_wait_at, name) for name in names}
    with replacing_forwards(model, {**forwards, head: _end}), ExitStack() as stack:
        route = partial(_route_alike, {})
        for experts in (module for module in model.modules() if isinstance(module, Experts)):
            stack.enter_context(experts.register_forward_pre_hook(route))
        for run in runs:
            # After an error, the other passes are unwound while the model is still as they need it.
            stack.callback(run.throw)
            run.switch()
        while runs := [run for run in runs if not run.dead]:
            name = min((run.layer for run in runs), key=rank.__getitem__)
            waiting = [run for run in runs if run.layer == name]
            outputs = visit(name, _inputs(waiting))
            if original:
                of_original = map(original(name), [run.x for run in waiting if run.is_original])
            for run in waiting:
                run.switch(next(of_original if run.is_original else outputs))
            release_freed_memory()
