"""A block's choice of experts for each token.

Where two experts nearly tie, sound engines choose differently. So the engine's choice passes if the
reference makes it too, once each router logit has moved in its favour by as much as rounding can.

Some routers have another input than their experts, which the engine does not show. Their logits
end the op before them instead, and the reference chooses from the engine's logits.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ...models.architectures import architecture_of
from ...models.experts import routers_of
from ...models.names import block_of, expert_of
from ...numerics.bounds import Distance, compare_routing_weights, exactly, router_bound
from ..findings import Finding
from ..ops import Actual
from ..recordings.engine_run import EngineRun
from ..recordings.rows import join_rows
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner, routing_blocks, separate_routers
from .base import Site


def router_site(block: int) -> str:
    return f"the router of block {block}"


@dataclass(frozen=True)
class RouterCall:
    input: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    logits: Tensor | None = None

    @property
    def output(self) -> Tensor:
        return self.topk_ids


def rows_routed_to(run: EngineRun, block: int, expert: int) -> list[Tensor]:
    """For each step, the rows that the engine sent to one expert."""
    calls, found = run.calls(router_site(block)), []
    for step, rows in enumerate(run.rows):
        ids = next((call.topk_ids[: len(rows)] for call in calls.get(step, {}).values()), rows[:0])
        # A missing or misshapen router call is the router's own failure.
        found.append(rows[(ids == expert).any(1)] if len(ids) == len(rows) else rows[:0])
    return found


def _last_matmul(router: nn.Module) -> Any:
    """The module whose weight gives the logits: the router itself, a layer inside it, or None."""
    matmuls = [x for x in router.modules() if getattr(getattr(x, "weight", None), "ndim", 0) == 2]
    return matmuls[-1] if matmuls else None


def watch_logits(router: nn.Module, on_logits: Callable[[Tensor], None]) -> RemovableHandle:
    """A router returns its logits first, unless it has a linear layer that gives them."""

    def report(_: nn.Module, args: Any, output: Any) -> None:
        on_logits((output[0] if isinstance(output, tuple) else output).flatten(0, -2))

    matmul: nn.Module = _last_matmul(router) or router
    return matmul.register_forward_hook(report)


class _FavourChosenExperts(TorchFunctionMode):
    """Raises the logits of the `chosen` experts, and lowers the others, by the router's bound.

    It knows the router's matmul by its shape, because no name for it holds in every model. Any
    `logits` take the place of that matmul's result.
    """

    def __init__(self, chosen: Tensor, dtype: torch.dtype, logits: Tensor | None) -> None:
        """`chosen` is 1 to raise a logit, -1 to lower it, and 0 to leave it."""
        super().__init__()
        self._chosen, self._dtype, self._logits = chosen, dtype, logits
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
        x, weight = args[0].flatten(0, -2), args[1]
        if self._logits is not None:
            x = self._logits.to(result.dtype)
            result, weight = x.reshape_as(result), torch.eye(x.shape[1], dtype=x.dtype)
        self.shift = router_bound(x, weight, self._dtype)
        return result + (self._chosen * self.shift).view_as(result).to(result.dtype)


class _RoutedError(Exception):
    """Leaves a block as soon as it has chosen its experts."""


def _logit_count(block: Any) -> int:
    """There may be more logits than experts: for shared ones, or for choosing no expert at all."""
    matmuls = filter(None, map(_last_matmul, routers_of(block)))
    return next((len(each.weight) for each in matmuls), block.experts.num_experts)


def _by_expert(call: RouterCall, values: Tensor, num_experts: int) -> Tensor:
    """From [tokens, top k] to [tokens, experts], so that the order of a choice does not matter."""
    return values.new_zeros(len(values), num_experts).scatter_add(1, call.topk_ids.long(), values)


class RouterSite(Site):
    kind = "router"

    def __init__(
        self, block: int, router: nn.Module | None, reference: Reference, run: EngineRun
    ) -> None:
        """`router` is given only if it may have another input than the experts."""
        # Quantized experts cannot be compared without their routing. Float ones may run in a
        # kernel that routes by itself and shows nothing.
        experts = (name for name in reference.layers if expert_of(name) is not None)
        super().__init__(router_site(block), run, required=block in map(block_of, experts))
        self._block, self._layers = block, reference.layers
        self._is_separate = router is not None
        # vLLM's ZAYA chooses by itself, and passes its choice on in the place of the logits.
        self._lacks_logits = (
            router is not None
            and architecture_of(reference.model.config.model_type).routers_carry_state
            and any(
                call.logits is None or call.logits.shape[1] != len(_last_matmul(router).weight)
                for by_rank in self.calls.values()
                for call in by_rank.values()
            )
        )

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        routers, blocks = separate_routers(reference.model), routing_blocks(reference.model)
        return (cls(block, routers.get(block), reference, run) for block in blocks)

    @property
    def runs_in_every_step(self) -> bool:
        """Routing that could not be compared has a note of its own."""
        return False

    def attach(self, reference: ReferencePass) -> None:
        def use_engine_routing(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            (x, ids, weights), rows, rank = args, reference.batch.rows, min(self.first_calls)
            if not self._is_separate:
                reference.offer(self.name, x)
            topk_ids = self.gather(rows, rank, lambda call: call.topk_ids)
            topk_weights = self.gather(rows, rank, lambda call: call.topk_weights)
            return x, topk_ids.to(ids.dtype), topk_weights.to(weights.dtype)

        experts = reference.model.expert_blocks[self._block].experts
        experts.register_forward_pre_hook(use_engine_routing)
        router = reference.model.separate_routers.get(self._block)
        if router and not self._lacks_logits:
            # The router runs again in `compare`, outside any batch.
            watch_logits(
                router, lambda x: reference.offer(self.name, x) if reference.is_running else None
            )

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        end = attrgetter("logits" if self._is_separate else "input")
        for rank in self.first_calls:
            yield (rank,), self.gather(rows, rank, end), slice(None)

    def _route(self, model: ReferenceRunner, x: Tensor) -> RouterCall:
        """What the reference's router makes of these inputs."""
        block, calls = model.expert_blocks[self._block], []

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            calls.append(RouterCall(*args))
            raise _RoutedError

        def zeros(name: str, x: Tensor) -> Tensor:
            """A shared expert may run before the router, and its output does not matter here."""
            return x.new_zeros(len(x), self._layers[name].out_features)

        if router := model.separate_routers.get(self._block):
            width = next(each for each in router.parameters() if each.ndim == 2).shape[1]
            with model.running(zeros):
                weights, ids = router(x.new_zeros(1, len(x), width, dtype=model.dtype))[1:3]
            return RouterCall(x, ids.flatten(0, -2), weights.flatten(0, -2))
        hook = block.experts.register_forward_pre_hook(stop, prepend=True)
        with hook, model.running(zeros), contextlib.suppress(_RoutedError):
            block(x.to(model.dtype)[None])
        return calls[0]

    def _compare_routing(self, model: ReferenceRunner, call: RouterCall) -> dict[str, Distance]:
        block, dtype = model.expert_blocks[self._block], call.input.dtype
        num_experts = block.experts.num_experts
        further = _logit_count(block) - num_experts

        def is_used(routing: RouterCall) -> Tensor:
            """A token that chooses no expert for a slot gets any one, with a weight of zero."""
            return (routing.topk_weights != 0) | (not further)

        def chosen(routing: RouterCall) -> Tensor:
            return _by_expert(routing, is_used(routing).long(), num_experts)

        def weights(routing: RouterCall) -> Tensor:
            return _by_expert(routing, routing.topk_weights.double(), num_experts)

        logits = call.logits if self._is_separate else None
        skips = ~is_used(call).all(1, keepdim=True)
        direction = 2 * torch.cat([chosen(call) > 0, skips.expand(-1, further)], 1) - 1
        with _FavourChosenExperts(0 * direction, dtype, logits):
            exact = self._route(model, call.input)
        with _FavourChosenExperts(direction, dtype, logits) as favour:
            favoured = self._route(model, call.input)
        flipped = (chosen(call) != chosen(exact)).any(1, keepdim=True)
        wrong = flipped & (chosen(call) != chosen(favoured)).any(1, keepdim=True)
        expected = torch.where(flipped, weights(favoured), weights(exact))
        # The engine's logits are up to one shift from the exact ones, and two from the favoured.
        logit_error = favour.shift * (1 + flipped)
        return {
            "tokens with other experts": exactly(wrong[:, 0]),
            "weights of the experts": compare_routing_weights(
                weights(call), expected, logit_error, dtype
            ),
        }

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        for step, by_rank in self.calls.items():
            first, *others = (call.topk_ids for call in by_rank.values())
            if not all(torch.equal(first, other) for other in others):
                yield self.wrong_call("ranks that chose other experts", step)
        if self._lacks_logits:
            return
        yield from self.compare_op("input")
        rows = torch.cat(list(self.run.rows))
        for rank in self.first_calls:
            call = join_rows([by_rank[rank] for by_rank in self.calls.values()])
            for measure, distance in self._compare_routing(model, call).items():
                yield self.finding("routing", measure, rows, [rank], distance)
