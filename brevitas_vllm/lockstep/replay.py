"""Runs a reference's float parts with the engine's outputs and choices in place of its own."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..checkpoint.schema import Layer
from ..models.names import block_of, expert_of, in_tower
from ..numerics.linear import Evaluation
from .findings import LOGITS, router_of
from .float_model import FloatModel
from .layers import by_rows
from .recording import Call, Recording, Route
from .timeline import Timeline


def _whole_output(
    calls: Sequence[Call], width: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """What the layer's collective should make of the ranks' outputs, computed in `dtype`."""
    first = calls[0]
    if first.result is None and first.shard.ranks > 1:
        output = sum((call.output.to(dtype) for call in calls[1:]), first.output.to(dtype))
    else:
        pieces = [(c.output if c.result is None else c.result, c.rows) for c in calls]
        output = by_rows(pieces, width).to(dtype)
    return output + bias.to("cpu", dtype) if first.bias_deferred and bias is not None else output


def _scatter(pieces: Sequence[tuple[Tensor, Tensor]], size: int = 0) -> Tensor:
    """Put values in their places. Rows that no piece has are zero."""
    places, values = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    empty = values.new_zeros(max(size, int(places.max()) + 1), values.shape[1])
    return empty.index_copy(0, places, values)


class Replay:
    """A layer's rows have places: those of their tokens, or in a vision tower their own.

    `samples` are calls of the layers whose bias the model adds, or whose weight it absorbs.
    """

    def __init__(
        self,
        layers: Mapping[str, Layer],
        recordings: Sequence[Recording],
        timeline: Timeline,
        samples: Mapping[str, Evaluation],
    ) -> None:
        self._layers, self._timeline, self._samples = layers, timeline, samples
        self._tokens = sum(map(len, timeline.places))
        self.steps = list(zip(*(recording.steps for recording in recordings), strict=True))
        self.absorbed = {name for recording in recordings for name in recording.absorbed}
        self._routes = [
            {block: route for step in ranks[::-1] for block, route in step.routes.items()}
            for ranks in self.steps
        ]

    def _calls(self, name: str, number: int) -> list[Call]:
        return [step.calls[name] for step in self.steps[number] if name in step.calls]

    def places(self, name: str, number: int) -> Tensor:
        """Where the rows of a layer's call in one step belong."""
        layer, tokens = self._layers.get(name), self._timeline.places[number]
        if name == LOGITS or (layer and layer.kind == "head"):
            # An engine takes only each request's last token through the head.
            return self._timeline.last_places[number]
        if in_tower(name):
            return torch.arange(max((len(call.x) for call in self._calls(name, number)), default=0))
        if (expert := expert_of(name)) is not None:
            return tokens[self._routes[number][block_of(name)].tokens_of(expert)]
        return tokens

    def _outputs(self, name: str, dtype: torch.dtype) -> Tensor | None:
        layer, sample = self._layers[name], self._samples.get(name)
        width = layer.in_features if layer.kind == "embedding" else layer.out_features
        bias = sample.bias if sample else None
        pieces = [
            (self.places(name, number), _whole_output(calls, width, bias, dtype))
            for number in range(len(self.steps))
            if (calls := self._calls(name, number))
        ]
        return _scatter(pieces, self._tokens) if pieces else None

    def _whole_route(self, block: int) -> Route:
        order = torch.cat(self._timeline.places).argsort()
        parts = (vars(routes[block]).values() for routes in self._routes)
        return Route(*(torch.cat(part)[order] for part in zip(*parts, strict=True)))

    def run(self, skeleton: FloatModel, dtype: torch.dtype) -> dict[str, Tensor]:
        """What arrives at each layer and router, and the logits, in the order of the model."""
        outputs = {n: self._outputs(n, dtype) for n in self._layers if n not in self.absorbed}
        routes = {block: self._whole_route(block) for block in self._routes[0]}
        arrived: dict[str, list[tuple[Tensor, Tensor]]] = {n: [] for n in outputs if in_tower(n)}

        def answer(name: str, x: Tensor) -> Tensor:
            at = torch.arange(len(x)) if in_tower(name) else span
            if (expert := expert_of(name)) is not None:
                at = span[routes[block_of(name)].tokens_of(expert)[span]]
            arrived.setdefault(name, []).append((at, x.clone()))
            if (recorded := outputs.get(name)) is not None:
                return recorded[at]
            return linear(x, self._samples[name].weight.to(x))

        def reroute(block: int, own: Route) -> Route:
            if block not in routes:  # a kernel for float experts that routes by itself
                return own
            arrived.setdefault(router_of(block), []).append((span, own.x.clone()))
            # They have this place in the order, whichever request reaches them first.
            for name in self._layers:
                if expert_of(name) is not None and block_of(name) == block:
                    arrived.setdefault(name, [])
            return Route(own.x, routes[block].experts[span], routes[block].weights[span])

        for request, span in self._timeline.spans():
            logits = skeleton.logits(request, answer, reroute)
            arrived.setdefault(LOGITS, []).append((span, logits))
        return {name: _scatter(pieces) for name, pieces in arrived.items() if pieces}
