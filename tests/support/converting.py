"""Rows and models for the tests of `convert --to compressed-tensors`."""

import re
from dataclasses import replace

import torch

from brevitas_vllm import prepare
from brevitas_vllm.cli import main
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.quantized_scales import QUANTIZED_SCALES, constant, scales_by
from brevitas_vllm_fixtures.schemes import SCHEMES

TOKENS = torch.randint(3, 300, (2, 16), generator=torch.Generator().manual_seed(0))


def weights(**settings):
    return LayerQuantization({f"weight_{key}": value for key, value in settings.items()})


def like(row, **settings):
    return replace(row, settings=row.settings | settings)


W4A16, W8A16 = SCHEMES["w4a16"], SCHEMES["w8a16"]
FP8 = weights(quant_format="float_ocp_e4m3")
NVFP4A16 = QUANTIZED_SCALES["e4m3-weight-scales"]


def convert(source, target, *options):
    return main(["convert", str(source), "--to=compressed-tensors", "-o", str(target), *options])


def one_block(rows, architecture="llama", more=(), dtype=torch.bfloat16, **shape):
    model = prepare(tiny_model(architecture, dtype, 1, **shape))
    names = (*linear_names(model), *more)
    plan = {name: row for key, row in rows.items() for name in names if re.search(key, name)}
    return apply_plan(model, plan)


def far_apart(factor):
    """NVFP4, with keys whose weights and global scale are larger than the others' by `factor`."""
    model = tiny_model("llama", torch.bfloat16, 1)
    model.model.layers[0].self_attn.k_proj.weight.data *= factor
    large = like(NVFP4A16, weight_kwargs=scales_by(constant(448 * 2.0**-9 * factor)))
    names = (name for name in linear_names(model) if "attn" in name)
    return apply_plan(model, {name: large if "k_proj" in name else NVFP4A16 for name in names})
