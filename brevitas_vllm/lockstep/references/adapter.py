"""A LoRA adapter as the reference has it: peft's own layers, without the layers that they wrap."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import linear

from ...utils.patching import replaced_attributes
from ..recordings.requests import AdapterRequest

# What peft calls the one adapter of a model.
DEFAULT = "default"


class LayerAdapter(ABC):
    @property
    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor, float]:
        """A, B and the scaling of a linear layer."""

    @abstractmethod
    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        """A layer's output with the adapter, from its input and its own output, in their dtype."""


class PeftLayer(LayerAdapter):
    """Runs the forward of one of peft's layers, whose base layer returns the given output."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @property
    def factors(self) -> tuple[Tensor, Tensor, float]:
        module = self._module
        return module.lora_A[DEFAULT].weight, module.lora_B[DEFAULT].weight, module.scaling[DEFAULT]

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        parameters = self._module.named_parameters()
        own = {name: each.to(output.dtype) for name, each in parameters if name.startswith("lora_")}
        with replaced_attributes(self._module.base_layer, forward=lambda _: output):
            adapted: Tensor = functional_call(self._module, own, x)
        return adapted


@dataclass(frozen=True)
class PeftExpertLayer(LayerAdapter):
    """One expert's part of the factors that peft adds to the fused weight of a block's experts."""

    lora_a: Tensor
    lora_b: Tensor
    scaling: float

    @property
    def factors(self) -> tuple[Tensor, Tensor, float]:
        return self.lora_a, self.lora_b, self.scaling

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        update = linear(linear(x, self.lora_a.to(x.dtype)), self.lora_b.to(x.dtype))
        return torch.add(output, update, alpha=self.scaling)


@dataclass(frozen=True)
class Adapter:
    request: AdapterRequest
    layers: Mapping[str, LayerAdapter]  # by the path of the reference's module
    rank: int  # the largest of any layer
    on_vocabulary: bool  # whether it adapts the embedding or the head
