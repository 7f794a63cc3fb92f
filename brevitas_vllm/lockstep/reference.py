"""The model that an engine is held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..checkpoint.schema import Layer
from ..models.architectures import Architecture
from ..numerics.linear import Evaluation, Overrides

Evaluate = Callable[[Tensor, Overrides | None], Evaluation]


@dataclass(frozen=True)
class Site:
    """What a module of the model is in the checkpoint: a layer, or some rows of one."""

    layer: str
    rows: Tensor | None = None


@dataclass(frozen=True)
class Reference:
    """`evaluator(name, device)` gives the function that evaluates one of the `layers`."""

    description: str
    model: nn.Module
    architecture: Architecture
    layers: Mapping[str, Layer]
    sites: Mapping[str, Site]  # by the module's name
    evaluator: Callable[[str, torch.device], Evaluate]
    # Buffers, by name, to use in place of the model's own. The description says why.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
