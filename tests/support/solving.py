"""Tiny models for the presets' solver."""

import random

import torch

from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.models.offloading import compute_on
from brevitas_vllm.quantization.solving.samples import Calibration
from brevitas_vllm.quantization.solving.solve import solve_preset
from brevitas_vllm_fixtures.models import tiny_model

CPU = torch.device("cpu")
# With two tokens, a sample skips most experts.
SAMPLES = [random.Random(size).choices(range(3, 300), k=size) for size in (120, 2, 100, 110)]
CALIBRATION = Calibration(SAMPLES)


def in_memory_and_on_disk(folder, name, dtype=torch.bfloat16, change=lambda _: None):
    change(model := tiny_model(name, dtype))
    model.save_pretrained(folder / "float")
    source = PretrainedModel(str(folder / "float"))
    offloaded = source.model(offload_to=folder / "scratch")
    compute_on(offloaded, CPU)
    return source.model(), offloaded


def solved(model, folder, preset, calibration, bits=None):
    (work := folder / "work").mkdir(exist_ok=True)
    solve_preset(model, preset, calibration, bits=bits, device=CPU, work=work)
    return model
