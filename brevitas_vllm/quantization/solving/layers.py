"""Solves one layer after another, and keeps each one's solution in a file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from brevitas.nn import QuantIdentity
from safetensors.torch import load_file
from torch import Tensor

from ...errors import RefusedError
from ...models.names import fused_with
from ...models.offloading import Offloaded
from ...numerics.widening import linear_with
from .handover import LayerPlan, input_quantizer, save_solution
from .passes import Forward, Inputs
from .qronos import Curvature, corrected_for_drift, curvature_of, round_by_gptq
from .scales import round_to_nearest, search_scales
from .transforms import equalizing_multiplier, transformed

# NVFP4 clips an input that is far above the largest in calibration. So we assume a larger one, and
# a much larger one for an expert that has seen fewer tokens than this.
_FEW_TOKENS, _MARGIN, _MARGIN_FOR_FEW = 512, 4, 32
# For a layer that has seen none. The scales are then normal numbers for inputs from 0.03 to 672.
_ASSUMED_INPUT = 256.0


class FloatLayers:
    """Reads the offloaded model's linear layers."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device, self._offloaded = model, device, Offloaded(model)
        # A forward pass replaces the offloaded parameters, by which `Offloaded` knows them.
        self._parameters = dict(model.named_parameters(remove_duplicate=False))

    def weight(self, name: str) -> Tensor:
        return self._offloaded.read(self._parameters[f"{name}.weight"]).to(self.device)

    def bias(self, name: str) -> Tensor | None:
        bias = self._parameters.get(f"{name}.bias")
        return None if bias is None else self._offloaded.read(bias).to(self.device)

    def forward(self, name: str) -> Forward:
        return linear_with(self.weight(name), self.bias(name))


def finite_curvature(name: str, batches: Iterator[tuple[Tensor, Tensor | None]]) -> Curvature:
    try:
        return curvature_of(batches)
    except FloatingPointError:
        raise RefusedError(
            f"{name}: its input is not finite on the calibration text. If the model overflows in "
            "float16, start from its bfloat16 or float32 weights."
        ) from None


@dataclass
class _Operands:
    """A layer's inputs as its weight meets them. Layers that read the same tensors share these."""

    name: str  # of the first such layer
    plan: LayerPlan
    inputs: Inputs
    multiplier: Tensor | None

    def _transformed(self, x: Tensor) -> Tensor:
        return transformed(x, self.multiplier, self.plan.rotation)

    @cached_property
    def largest_input(self) -> Tensor | None:
        if self.plan.inputs != "nvfp4":
            return None
        own = self.inputs.own
        tokens = sum(x.shape[:-1].numel() for x in own)
        margin = _MARGIN if tokens >= _FEW_TOKENS else _MARGIN_FOR_FEW
        return margin * torch.stack([self._transformed(x).abs().max() for x in own]).max()

    @cached_property
    def quantized(self) -> list[Tensor]:
        own = self.inputs.own
        if not self.plan.inputs:
            return own
        quantizer = QuantIdentity(input_quantizer(self.plan, self.largest_input))
        quantizer.to(own[0].device, own[0].dtype).eval()
        return [quantizer(self._transformed(x).to(x.dtype)) for x in own]

    @cached_property
    def curvature(self) -> Curvature:
        originals = map(self._transformed, self.inputs.original or ())
        return finite_curvature(self.name, zip_longest(self.quantized, originals))


class LayerSolver:
    def __init__(self, layers: FloatLayers, plans: Mapping[str, LayerPlan], work: Path) -> None:
        self._layers, self._plans, self._work = layers, plans, work
        self._last: _Operands | None = None
        self._members: dict[str, list[str]] = defaultdict(list)
        for name in plans:
            self._members[fused_with(name)].append(name)

    def file(self, name: str) -> Path:
        return self._work / f"{name}.safetensors"

    def _operands(self, name: str, inputs: Inputs) -> _Operands:
        plan, last = self._plans[name], self._last
        if last and inputs.are(last.inputs) and plan.on_inputs == last.plan.on_inputs:
            return last
        self._last = last = multiplier = None
        if plan.equalizes:
            # vLLM runs the members of a fused layer as one only if they have the same multiplier.
            fused = self._members[fused_with(name)]
            multiplier = equalizing_multiplier(inputs.own, list(map(self._layers.weight, fused)))
        self._last = _Operands(name, plan, inputs, multiplier)
        return self._last

    def _solve(
        self,
        name: str,
        multiplier: Tensor | None,
        largest_input: Tensor | None,
        curvature: Curvature | None,
    ) -> dict[str, Tensor]:
        plan, original = self._plans[name], self._layers.weight(name)
        reciprocal = None if multiplier is None else 1 / multiplier.float()
        weight = transformed(original, reciprocal, plan.rotation)
        form, dtype = plan.weight, original.dtype
        if curvature:
            weight = corrected_for_drift(weight, curvature)
            scales = search_scales(weight, curvature.importance, form, dtype)
            weight = round_by_gptq(weight, form, scales, curvature)
        else:
            scales = search_scales(weight, None, form, dtype)
            weight = round_to_nearest(weight, form, scales)
        shape = (len(weight), -1, 1) if form.group_size else (-1, 1)
        tensors = {
            "weight": weight.to(dtype),
            "bias": self._layers.bias(name),
            "scale": scales.scale.to(dtype).view(shape),
            "multiplier": multiplier,
            "largest_input": largest_input,
        }
        if scales.zero_point is not None:
            tensors["zero_point"] = scales.zero_point.to(dtype).view(shape)
        # With the file's layout, a matmul rounds as it does in a run that resumes from the file.
        solution = {key: x.contiguous() for key, x in tensors.items() if x is not None}
        save_solution(solution, self.file(name))
        return solution

    def solve_without_inputs(self, name: str) -> None:
        plan, unread = self._plans[name], self._layers.model.get_submodule(name).weight
        ones = torch.ones(unread.shape[1], dtype=unread.dtype, device=self._layers.device)
        multiplier = ones if plan.equalizes else None
        largest = torch.tensor(_ASSUMED_INPUT) if plan.inputs == "nvfp4" else None
        self._solve(name, multiplier, largest, None)

    def outputs(self, name: str, inputs: Inputs) -> Iterator[Tensor]:
        """The quantized layer's. It is solved first, unless an earlier run has done that."""
        operands = self._operands(name, inputs)
        if self.file(name).exists():
            solution = {k: x.to(self._layers.device) for k, x in load_file(self.file(name)).items()}
        else:
            found = operands.multiplier, operands.largest_input, operands.curvature
            solution = self._solve(name, *found)
        return map(linear_with(solution["weight"], solution.get("bias")), operands.quantized)
