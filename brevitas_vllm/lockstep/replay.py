"""Runs the reference over the requests, going on from the engine's value after each site.

Errors therefore cannot build up: what arrives at a site has been through one segment only. The
attention site is the exception. It is checked on its own, and also stays part of its segment.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.bounds import segment_bound
from .engine_run import EngineRun, by_token
from .reference import Reference
from .segment_model import SegmentModel


class Replay:
    """One pass in one dtype. Each site first attaches to `model`, and then `run` is called."""

    def __init__(self, reference: Reference, replaced: Collection[str], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model = SegmentModel(reference, replaced, float64=dtype == torch.float64)
        # For each replaced layer, the function from its input to the output to go on with.
        self.layer_outputs: dict[str, Callable[[Tensor], Tensor]] = {}
        # The token indices of the request that is running.
        self.token_indices = torch.arange(0)
        self._kept: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def keep(self, site: str, token_indices: Tensor, values: Tensor) -> None:
        """Note what the reference computed for a site, to compare the engine with afterwards."""
        self._kept[site].append((token_indices, values.clone()))

    def run(self, run: EngineRun) -> dict[str, Tensor]:
        """Returns what each site kept, by token index."""
        for request_id, request in run.requests.items():
            self.token_indices = run.request_indices(request_id)
            self.model.logits(request, lambda name, x: self.layer_outputs[name](x))
        return {site: by_token(self._kept.pop(site)) for site in list(self._kept)}


@dataclass(frozen=True)
class Expected:
    """What the reference's segments computed, by site and then by token index.

    That is the input of a linear layer, an embedding or a router, and the output of any other site.
    """

    rounded: dict[str, Tensor]  # in the engine's dtype, which shows how much rounding can do
    precise: dict[str, Tensor]  # in float64, which the engine is compared with
    dtype: torch.dtype
    model: SegmentModel  # the one in float64

    def bound(self, site: str) -> float:
        """The relative error that the segment before this site may have."""
        return segment_bound(self.rounded[site].to(self.dtype), self.precise[site])
