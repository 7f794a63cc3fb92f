"""The choice of experts, compared as a step of its own.

Where two experts nearly tie, sound engines choose differently. So the engine's choice passes if the
reference makes it too once each router logit has moved in its favour by what rounding can do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..numerics.bounds import Distance, compare_routing_weights, router_bound
from .float_model import FloatModel
from .recording import Route


class _Favour(TorchFunctionMode):
    """Finds the router's product by its shape: no name for it holds in every model."""

    def __init__(self, chosen: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._chosen, self._dtype = chosen, dtype
        self.moved = torch.zeros(len(chosen), 1, dtype=torch.float64)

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
        self.moved = router_bound(args[0].flatten(0, -2), args[1], self._dtype)
        return result + torch.where(self._chosen, self.moved, -self.moved).view_as(result)


def _by_expert(route: Route, values: Tensor, experts: int) -> Tensor:
    empty = values.new_zeros(len(values), experts)
    return empty.scatter_add(1, route.experts.long(), values)


def judge_route(skeleton: FloatModel, block: int, route: Route) -> dict[str, Distance]:
    """`skeleton` is in float64, and its router is given the engine's input."""
    experts = skeleton.expert_blocks[block].experts.num_experts

    def chosen(route: Route) -> Tensor:
        return _by_expert(route, torch.ones_like(route.experts, dtype=torch.int64), experts)

    own = skeleton.route(block, route.x.double())
    with _Favour(chosen(route) > 0, route.x.dtype) as favour:
        favoured = skeleton.route(block, route.x.double())
    shares = [_by_expert(r, r.weights.double(), experts) for r in (route, own, favoured)]
    flipped, differing = ((chosen(route) != chosen(r)).any(1, True) for r in (own, favoured))
    expected, apart = torch.where(flipped, shares[2], shares[1]), favour.moved * (1 + flipped)
    return {
        "tokens with other experts": Distance(int((flipped & differing).sum()), 0),
        "weights of the experts": compare_routing_weights(
            shares[0], expected, apart, route.x.dtype
        ),
    }
