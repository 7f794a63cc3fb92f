"""Runs the reference over the requests, going on from the engine's value at every site.

Errors therefore cannot build up: what arrives at a site has been through one segment only.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.bounds import segment_bound
from .engine_run import EngineRun, by_token
from .float_model import FloatModel
from .reference import Reference


class Replay:
    """One pass in one dtype. Each site first attaches to `model`, and then `run` is called."""

    def __init__(self, reference: Reference, replaced: Collection[str], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model = FloatModel(reference, replaced, float64=dtype == torch.float64)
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
    """What the reference computed for each site, by token index."""

    served: dict[str, Tensor]  # in the engine's dtype, which shows how much rounding can do
    precise: dict[str, Tensor]  # in float64, which the engine is compared with
    dtype: torch.dtype
    model: FloatModel  # the one in float64

    def bound(self, site: str) -> float:
        """The relative error that the segment before this site may have."""
        return segment_bound(self.served[site].to(self.dtype), self.precise[site])
