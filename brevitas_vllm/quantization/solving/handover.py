"""Makes a solved layer into a Brevitas layer, whose tensors stay in the solution's file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from brevitas.graph.equalize import EqualizedModule, RotatedModule
from brevitas.nn import QuantLinear, ScaleBias
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ...models.offloading import offload
from ...numerics.specs import IntFormat
from ...utils.user_files import write_whole
from .. import nvfp4
from ..linears import quantizers
from ..presets import PRESETS, WeightFormat


@dataclass(frozen=True)
class LayerPlan:
    """What is decided about a layer before it is solved."""

    weight: WeightFormat
    inputs: str | None = None  # the preset whose input quantizer it has
    # Only a layer with an input quantizer has these.
    rotation: int | None = None
    equalizes: bool = False

    @property
    def on_inputs(self) -> tuple[object, ...]:
        return self.inputs, self.rotation, self.equalizes


def save_solution(tensors: Mapping[str, Tensor], file: Path) -> None:
    """The keys are `weight`, `bias`, `scale`, `zero_point`, `multiplier` and `largest_input`.

    A run that resumes trusts any file that it finds, so the file must appear whole.
    """
    write_whole(file, save({key: x.cpu() for key, x in tensors.items()}))


class _SolutionTensors(Mapping[str, Tensor]):
    """A module's parameters for accelerate's hook, each under its key in the file."""

    def __init__(self, file: Path, **keys: str) -> None:
        self._file, self._keys = file, keys

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self._keys[name])
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Solved(nn.Module):
    """Gives a Brevitas quantizer the scales or zero-points that were found for it.

    Brevitas' own modules store a threshold to divide, which in 16 bits cannot give every scale.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(value, requires_grad=False)

    def forward(self, *_: Tensor) -> Tensor:
        return self.value


class _Rotated(RotatedModule):  # type: ignore[misc]
    def forward(self, inp: Tensor) -> Any:
        """`EqualizedModule` would pass the base class's empty `**kwargs` as a second argument."""
        return super().forward(inp)


@cache
def _weight_quantizer(form: WeightFormat) -> Any:
    element = form.element
    settings = {
        "weight_bit_width": element.bits,
        "weight_quant_format": "int" if isinstance(element, IntFormat) else f"float_ocp_{element}",
        "weight_quant_type": "asym" if form.has_zero_point else "sym",
        "weight_quant_granularity": "per_group" if form.group_size else "per_channel",
        "weight_group_size": form.group_size,
    }
    return quantizers(settings)[0]


@cache
def _dynamic_quantizer(preset: str) -> Any:
    settings = PRESETS[preset].inputs
    assert isinstance(settings, Mapping)
    return quantizers(settings)[1]


def input_quantizer(plan: LayerPlan, largest_input: Tensor | None) -> Any:
    if plan.inputs and largest_input is not None:
        return nvfp4.input_quantizer(float(largest_input))
    return plan.inputs and _dynamic_quantizer(plan.inputs)


def brevitas_layer(plan: LayerPlan, tensors: Mapping[str, Tensor]) -> tuple[nn.Module, Any]:
    """The layer with its transforms around it, and the `QuantLinear` itself."""
    weight, bias = tensors["weight"], tensors.get("bias")
    core = QuantLinear(
        *weight.shape[::-1],
        bias=bias is not None,
        weight_quant=_weight_quantizer(plan.weight),
        input_quant=input_quantizer(plan, tensors.get("largest_input")),
        dtype=weight.dtype,
        device=weight.device,
    )
    core.weight.data = weight
    if bias is not None:
        core.bias.data = bias
    for key, module in ("scale", "scaling_impl"), ("zero_point", "zero_point_impl"):
        if key in tensors:
            setattr(core.weight_quant.tensor_quant, module, Solved(tensors[key]))
    layer = _Rotated(core, k=1, hidden_dim=plan.rotation) if plan.rotation else core
    if plan.equalizes:
        multiplier = ScaleBias(weight.shape[1], bias=False, runtime_shape=(-1,))
        multiplier.weight.data = tensors["multiplier"]
        layer = EqualizedModule(multiplier, layer)
    # As Brevitas' own entry point does, cast the constants that it made in float32.
    return layer.to(weight.device, weight.dtype).eval(), core


def _stand_in(stored: Any, device: torch.device) -> Tensor:
    """Has the shape and the dtype of a slice of safetensors, whose values it does not read."""
    return torch.empty(stored.get_shape(), dtype=stored[:0].dtype, device=device)


def offloaded_layer(plan: LayerPlan, file: Path, device: torch.device) -> nn.Module:
    """Its weight, bias, scales and zero-points are read from `file` for each call, and not here."""
    with safe_open(file, "pt") as stored:
        tensors = {
            key: stored.get_tensor(key).to(device)
            if key in ("multiplier", "largest_input")
            else _stand_in(stored.get_slice(key), device)
            for key in stored.keys()  # noqa: SIM118
        }
    layer, core = brevitas_layer(plan, tensors)
    quantizer = core.weight_quant.tensor_quant
    keys = {core: {"weight": "weight", "bias": "bias"}, quantizer.scaling_impl: {"value": "scale"}}
    if isinstance(quantizer.zero_point_impl, Solved):
        keys[quantizer.zero_point_impl] = {"value": "zero_point"}
    for module, own in keys.items():
        offload(module, device, _SolutionTensors(file, **own))
    return layer
