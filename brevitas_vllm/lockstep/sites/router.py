"""A block's choice of experts for each token.

Where two experts nearly tie, sound engines choose differently. So the engine's choice passes if the
reference makes it too, once each router logit has moved in its favour by as much as rounding can.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ...models.names import block_of, expert_of
from ...numerics.bounds import Distance, compare_relative, compare_routing_weights, router_bound
from ..engine_run import EngineRun, by_token
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected, Replay
from ..segment_model import SegmentModel, routing_blocks
from .base import Site


def router_site(block: int) -> str:
    return f"the router of block {block}"


@dataclass(frozen=True)
class RouterCall:
    input: Tensor
    topk_ids: Tensor
    topk_weights: Tensor

    @property
    def output(self) -> Tensor:
        return self.topk_ids


def tokens_routed_to(run: EngineRun, block: int, expert: int, step: int) -> Tensor:
    """The indices of those of a step's tokens that the engine sent to one expert."""
    calls = run.calls(router_site(block)).get(step)
    tokens = run.token_indices(step)
    # A missing or misshapen router call is the router's own failure.
    if not calls or len(ids := next(iter(calls.values())).topk_ids) != len(tokens):
        return tokens[:0]
    return tokens[(ids == expert).any(1)]


class _FavourChosenExperts(TorchFunctionMode):
    """Raises the logits of the `chosen` experts, and lowers the others, by the router's bound.

    It knows the router's matmul by its shape, because no name for it holds in every model.
    """

    def __init__(self, chosen: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._chosen, self._dtype = chosen, dtype
        self.shift = torch.zeros(len(chosen), 1, dtype=torch.float64)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not linear or result.numel() != self._chosen.numel():
            return result
        self.shift = router_bound(args[0].flatten(0, -2), args[1], self._dtype)
        return result + torch.where(self._chosen, self.shift, -self.shift).view_as(result)


class _RoutedError(Exception):
    """Leaves a block as soon as it has chosen its experts."""


def _by_expert(call: RouterCall, values: Tensor, num_experts: int) -> Tensor:
    """From [tokens, top k] to [tokens, experts], so that the order of a choice does not matter."""
    return values.new_zeros(len(values), num_experts).scatter_add(1, call.topk_ids.long(), values)


class RouterSite(Site):
    kind = "router"
    call_type = RouterCall

    def __init__(self, block: int, reference: Reference, run: EngineRun) -> None:
        # Quantized experts cannot be compared without their routing. Float ones may run in a
        # kernel that routes by itself and shows nothing.
        experts = (name for name in reference.layers if expert_of(name) is not None)
        super().__init__(router_site(block), run, required=block in map(block_of, experts))
        self._block, self._layers = block, reference.layers

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(block, reference, run) for block in routing_blocks(reference.model))

    def attach(self, replay: Replay) -> None:
        firsts = [(self.token_indices(s), next(iter(r.values()))) for s, r in self.calls.items()]
        topk_ids = by_token((tokens, call.topk_ids) for tokens, call in firsts)
        topk_weights = by_token((tokens, call.topk_weights) for tokens, call in firsts)

        def use_engine_routing(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            (x, ids, weights), tokens = args, replay.token_indices
            replay.keep(self.name, tokens, x)
            return x, topk_ids[tokens].to(ids.dtype), topk_weights[tokens].to(weights.dtype)

        experts = replay.model.expert_blocks[self._block].experts
        experts.register_forward_pre_hook(use_engine_routing)

    def _route(self, model: SegmentModel, x: Tensor) -> RouterCall:
        """What the reference's router makes of these inputs."""
        block, calls = model.expert_blocks[self._block], []

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            calls.append(RouterCall(*args))
            raise _RoutedError

        def zeros(name: str, x: Tensor) -> Tensor:
            """A shared expert may run before the router, and its output does not matter here."""
            return x.new_zeros(len(x), self._layers[name].out_features)

        hook = block.experts.register_forward_pre_hook(stop, prepend=True)
        with hook, model.running(zeros), contextlib.suppress(_RoutedError):
            block(x.double()[None])
        return calls[0]

    def _compare_routing(self, model: SegmentModel, call: RouterCall) -> dict[str, Distance]:
        num_experts, dtype = model.expert_blocks[self._block].experts.num_experts, call.input.dtype

        def chosen(routing: RouterCall) -> Tensor:
            return _by_expert(routing, torch.ones_like(routing.topk_ids).long(), num_experts)

        def weights(routing: RouterCall) -> Tensor:
            return _by_expert(routing, routing.topk_weights.double(), num_experts)

        exact = self._route(model, call.input)
        with _FavourChosenExperts(chosen(call) > 0, dtype) as favour:
            favoured = self._route(model, call.input)
        flipped = (chosen(call) != chosen(exact)).any(1, keepdim=True)
        wrong = flipped & (chosen(call) != chosen(favoured)).any(1, keepdim=True)
        expected = torch.where(flipped, weights(favoured), weights(exact))
        # The engine's logits are up to one shift from the exact ones, and two from the favoured.
        logit_error = favour.shift * (1 + flipped)
        return {
            "tokens with other experts": Distance(int(wrong.sum()), 0),
            "weights of the experts": compare_routing_weights(
                weights(call), expected, logit_error, dtype
            ),
        }

    def compare(self, expected: Expected) -> Iterator[Finding]:
        precise, bound = expected.precise[self.name], expected.bound(self.name)
        for step, rank, call in self.each_call():
            if not torch.equal(call.topk_ids, next(iter(self.calls[step].values())).topk_ids):
                yield self.wrong_call("ranks that chose other experts", step)
            distance = compare_relative(call.input, precise[self.token_indices(step)], bound)
            yield self.finding("input", "relative", step, [rank], distance)
            for measure, distance in self._compare_routing(expected.model, call).items():
                yield self.finding("routing", measure, step, [rank], distance)
