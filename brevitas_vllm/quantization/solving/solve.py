"""Quantizes an offloaded model by a preset."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ...models.attention import check_attention
from ...models.names import expands_latents
from ...numerics.cublas import summing_in_float32
from ...numerics.widening import WideningLinears
from ...utils.memory import releasing_memory
from ...utils.progress import progress_bar
from ...utils.user_files import write_whole
from ..attention import quantize_attention
from ..linears import linear_names
from ..presets import PRESETS, WeightFormat
from ..unreached import report_unreached
from .budget import choose_formats
from .handover import LayerPlan, offloaded_layer
from .layers import FloatLayers, LayerSolver
from .passes import Inputs, run_by_layer
from .samples import Calibration, first_tokens

_FORMATS = TypeAdapter(dict[str, WeightFormat])
_ATTENTION_TOKENS = 8192


def _plan(preset: str, name: str, columns: int, weight: WeightFormat, has_text: bool) -> LayerPlan:
    own = PRESETS[preset]
    if expands_latents(name):
        return LayerPlan(weight)
    rotation = math.gcd(columns, own.rotation or 1)
    inputs = preset if own.inputs else None
    return LayerPlan(weight, inputs, rotation if rotation > 1 else None, own.equalizes and has_text)


def _formats_within(
    bits: float,
    layers: FloatLayers,
    names: Sequence[str],
    calibration: Calibration | None,
    work: Path,
) -> dict[str, WeightFormat]:
    """The choice is kept, since the layers that an earlier run solved depend on it."""
    if not (file := work / "formats.json").exists():
        samples = calibration.samples if calibration else None
        write_whole(file, _FORMATS.dump_json(choose_formats(layers, names, bits, samples, work)))
    return _FORMATS.validate_json(file.read_bytes())


def _solve_on_text(
    solver: LayerSolver, layers: FloatLayers, names: Sequence[str], calibration: Calibration
) -> None:
    def visit(name: str, inputs: Inputs) -> Iterator[Tensor]:
        outputs = solver.outputs(name, inputs)
        progress.update()
        return outputs

    with progress_bar(names, "Calibrating", "layer") as progress:
        run_by_layer(layers.model, names, calibration.samples, layers.device, visit, layers.forward)
    if missed := [name for name in names if not solver.file(name).exists()]:
        report_unreached(missed, "Qronos")


@torch.no_grad()
@summing_in_float32()
def solve_preset(
    model: Any,
    preset: str,
    calibration: Calibration | None,
    *,
    bits: float | None = None,
    kept: Collection[str] = (),
    device: torch.device,
    work: Path,
) -> list[str]:
    """Makes `model` a Brevitas model, which reads from `work`. Returns the methods' names.

    `work` gets a file for each layer, and a layer that has one already is not solved again.
    """
    own, layers = PRESETS[preset], FloatLayers(model, device)
    names = [name for name in linear_names(model) if name not in kept]
    if own.attention:
        check_attention(model)
    if own.inputs and any(map(expands_latents, names)):
        print("Leaving the inputs of kv_b_proj in float, as MLA needs.", file=sys.stderr)
    formats = dict.fromkeys(names, own.weight)
    if bits and names:
        formats = _formats_within(bits, layers, names, calibration, work)
    plans = {
        name: _plan(preset, name, model.get_submodule(name).in_features, form, bool(calibration))
        for name, form in formats.items()
    }
    solver = LayerSolver(layers, plans, work)
    if calibration and not all(solver.file(name).exists() for name in names):
        _solve_on_text(solver, layers, names, calibration)
    for name in releasing_memory(progress_bar(names, "Quantizing", "layer")):
        if not solver.file(name).exists():
            solver.solve_without_inputs(name)
        model.set_submodule(name, offloaded_layer(plans[name], solver.file(name), device))
    if own.attention and calibration:
        with WideningLinears():
            samples = first_tokens(calibration.samples, _ATTENTION_TOKENS)
            quantize_attention(model, own.attention, samples, device)
    methods = {
        "widths and groups by layer": bits,
        "equalization": own.equalizes and calibration,
        "rotation": own.rotation,
        "scale search": True,
        "Qronos": calibration,
    }
    return [name for name, is_used in methods.items() if is_used]
