"""The compressed-tensors scheme that means the same as each layer's, or why there is none."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ...checkpoint.schema import Layer
from ...models.names import expert_of, fused_with, in_tower
from ...numerics.specs import FloatFormat, WeightSpec
from ...refusals import REFUSALS

_OCP_E4M3 = FloatFormat(4, 3, 7, 448.0)
_E2M1, _NVFP4_GROUP = FloatFormat(2, 1, 1, 6.0), 16
# The sizes that Marlin takes, which is vLLM's usual kernel for these weights.
_GROUP_SIZES = 128, 64, 32
_FEWEST_BITS = 2
# Where we are free to choose a group size, its groups are whole on up to this many ranks.
_RANKS = 8
# vLLM builds this layer of one output in float, so it gets Brevitas' weight already dequantized.
_BUILT_IN_FLOAT = ".shared_expert_gate"


@dataclass(frozen=True)
class WeightArgs:
    """The fields of the library's `QuantizationArgs` that vary here."""

    type: Literal["int", "float"]
    num_bits: int
    symmetric: bool
    group_size: int | None  # None for a scale per channel

    @property
    def is_nvfp4(self) -> bool:
        return (self.type, self.num_bits) == ("float", _E2M1.bits)

    def __str__(self) -> str:
        if self.is_nvfp4:
            return "NVFP4A16"
        element = f"int{self.num_bits}" if self.type == "int" else "FP8"
        groups = f"in groups of {self.group_size}" if self.group_size else "per channel"
        return f"{element} {groups}{'' if self.symmetric else ' with zero-points'}"


def _check_weight_only(layer: Layer) -> None:
    name, scheme = layer.name, layer.scheme
    for side, spec in scheme.activations.items():
        raise REFUSALS["ct-activations"].error(name, side=side, spec=spec)
    if scheme.transforms:
        raise REFUSALS["ct-transform"].error(name, transform=scheme.transforms[0])
    if scheme.low_rank:
        raise REFUSALS["ct-low-rank"].error(name)
    if layer.bias == "added":
        raise REFUSALS["ct-added-bias"].error(name)
    kind = "layer of a tower" if in_tower(name) else layer.kind
    if scheme.weight and kind != "linear":
        raise REFUSALS["ct-outside-blocks"].error(name, kind=kind)


def _check_weight(name: str, spec: WeightSpec) -> None:
    if spec.group_dim == 0:
        raise REFUSALS["ct-group-dimension"].error(name)
    if spec.element.kind == "int":
        if spec.element.bits > 8:
            raise REFUSALS["ct-wide-integers"].error(name, spec=spec)
    elif spec.group_size:
        raise REFUSALS["ct-minifloat-groups"].error(name, spec=spec)
    elif spec.element != _OCP_E4M3:
        raise REFUSALS["ct-minifloat"].error(name, spec=spec)
    elif expert_of(name) is not None:
        raise REFUSALS["ct-fp8-experts"].error(name)


def _largest_group(layer: Layer, group_size: int) -> int:
    """The largest size whose groups are whole, and each lie within one of Brevitas' groups."""
    edges = layer.in_features, min(group_size, layer.in_features)
    for size in _GROUP_SIZES:
        if not any(edge % size for edge in edges):
            return size
    raise REFUSALS["ct-group-size"].error(
        layer.name, in_features=layer.in_features, group_size=group_size
    )


def _group_for_experts(layers: list[Layer]) -> int:
    """Of vLLM's back ends for experts, only Marlin takes a scale per channel.

    So that scale is repeated for each group. vLLM cannot split a group between ranks.
    """
    for layer in layers:
        if layer.in_features % _GROUP_SIZES[-1]:
            raise REFUSALS["ct-expert-inputs"].error(layer.name, in_features=layer.in_features)
    common = math.gcd(*(layer.in_features for layer in layers))
    return next((size for size in _GROUP_SIZES if not common % (size * _RANKS)), _GROUP_SIZES[-1])


def _nvfp4_args(layers: list[Layer]) -> WeightArgs:
    for layer in layers:
        if layer.in_features % _NVFP4_GROUP:
            raise REFUSALS["ct-nvfp4-inputs"].error(layer.name, in_features=layer.in_features)
    return WeightArgs("float", _E2M1.bits, True, _NVFP4_GROUP)


def _shared_args(spec: WeightSpec, layers: list[Layer]) -> WeightArgs:
    """Layers with one scheme keep one, as transformers' `dequantize=True` reads only the first."""
    if spec == WeightSpec(_E2M1, "group", _NVFP4_GROUP):
        return _nvfp4_args(layers)
    _check_weight(layers[0].name, spec)
    element, size = spec.element, spec.group_size
    # The library's codes are signed, so unsigned ones need a zero-point to shift them.
    symmetric = element.min_value < 0 and not spec.zero_point
    bits = max(element.bits, _FEWEST_BITS)
    for layer in layers:
        if not symmetric and layer.out_features * bits % 32:
            raise REFUSALS["ct-zero-point-rows"].error(layer.name, out_features=layer.out_features)
    if size:
        size = min(_largest_group(layer, size) for layer in layers)
    elif expert_of(layers[0].name) is not None:
        size = _group_for_experts(layers)
    return WeightArgs(element.kind, bits, symmetric, size)


def choose_args(layers: Iterable[Layer]) -> dict[str, WeightArgs]:
    """For each layer that is written with quantized weights."""
    alike: dict[tuple[WeightSpec, bool], list[Layer]] = {}
    for layer in layers:
        _check_weight_only(layer)
        if (spec := layer.scheme.weight) and not layer.name.endswith(_BUILT_IN_FLOAT):
            # Experts get groups that their scheme lacks, which other layers are better without.
            gains_groups = not spec.group_size and expert_of(layer.name) is not None
            alike.setdefault((spec, gains_groups), []).append(layer)
    shared = [(_shared_args(spec, own), own) for (spec, _), own in alike.items()]
    return {layer.name: args for args, own in shared for layer in own}


def _fused_layer(name: str) -> str:
    """A key that is the same for all the layers that must have this one's scheme."""
    return fused_with(name) if expert_of(name) is None else "experts"


def check_fused_layers(chosen: Mapping[str, WeightArgs], float_layers: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for name in (*chosen, *float_layers):
        other = first.setdefault(_fused_layer(name), name)
        own, others = (chosen.get(each, "in float") for each in (name, other))
        if own != others:
            raise REFUSALS["ct-mixed-fused"].error(name, own=own, other=other, others=others)
