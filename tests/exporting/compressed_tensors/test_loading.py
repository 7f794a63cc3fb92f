"""transformers and vLLM load a converted model without us, and get Brevitas' values."""

import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field

import pytest
import torch

from brevitas_vllm import export, prepare
from brevitas_vllm.exporting.compressed_tensors.model_types import TYPES_WITH_EXPERTS
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.presets import mx
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from brevitas_vllm_fixtures.schemes import FEATURES
from tests.support import ROOT
from tests.support.converting import (
    FP8,
    NVFP4A16,
    TOKENS,
    W4A16,
    W8A16,
    convert,
    like,
    one_block,
    weights,
)
from tests.support.simulated.gpus import GPUS

pytestmark = pytest.mark.filterwarnings("ignore:Besides any embedding and head")

W4_SYMMETRIC = weights(bit_width=4, quant_granularity="per_group", group_size=64)


@dataclass(frozen=True)
class Model:
    """`rows` maps patterns for layers' names to their rows. The first that matches counts."""

    rows: dict
    architecture: str = "llama"
    dtype: torch.dtype = torch.bfloat16
    shape: dict = field(default_factory=dict)
    more: tuple = ()  # layers that a preset would leave in float
    in_transformers: bool = True

    def build(self):
        # Groups of 128 do not divide 320 inputs.
        shape = {"intermediate_size": 320} | self.shape
        model = prepare(tiny_model(self.architecture, self.dtype, real_heads=True, **shape))
        plan = {
            name: next((row for key, row in self.rows.items() if re.search(key, name)), None)
            for name in (*linear_names(model), *self.more)
        }
        return apply_plan(model, {name: row for name, row in plan.items() if row})


_SHARED_EXPERT = {"shared_expert_intermediate_size": 192}
BATCHES = {
    "usual": {
        "w4a16": Model({"": W4A16}, shape={"tie_word_embeddings": True}),
        "mixed": Model({"0.mlp.down": None, "0.self_attn": FP8, "mlp": W8A16, "": W4_SYMMETRIC}),
    },
    "schemes": {
        "w8a16": Model({"": W8A16}, "qwen2"),
        "float16": Model({"": W4A16}, dtype=torch.float16),
        "fp8": Model({"": FP8}),
        "fp8-tensor": Model({"": like(FP8, weight_quant_granularity="per_tensor")}),
        "int8-tensor": Model({"": weights(quant_granularity="per_tensor")}),
        "uint8": Model({"": like(W4A16, weight_bit_width=8)}),
        "uint4-channel": Model({"": like(W4A16, weight_quant_granularity="per_channel")}),
        "unsigned-without-zero-points": Model({"": weights(bit_width=4, kwargs={"signed": False})}),
        "uint1": Model({"": like(W4A16, weight_bit_width=1)}),
        "uint3": Model({"": like(W4A16, weight_bit_width=3)}),
        "int2": Model({"": like(W4_SYMMETRIC, weight_bit_width=2)}),
        "int5-narrow": Model({"": weights(bit_width=5, kwargs={"narrow_range": True})}),
        "groups-of-96": Model({"": like(W4A16, weight_group_size=96)}),
        "groups-of-512": Model({"": like(W4A16, weight_group_size=512)}),
        "signed-scales": Model({"": weights(bit_width=4, scale_precision="signed_float_scale")}),
        "mxint8": Model({"": LayerQuantization(mx("int", 8) | {"input_bit_width": None})}),
        "gptq": Model({"": FEATURES["gptq"]}),
        "mixed-zero-points": Model({"mlp": W4A16, "": W8A16}, in_transformers=False),
    },
    "types": {
        **{
            name: Model({"": W4A16}, name)
            for name in ("phi3", "gpt_neox", "falcon", "gemma3", "gemma4", "qwen2_vl")
        },
        # vLLM takes this size for the mixer's, which is twice the hidden size in transformers.
        "mamba2": Model({"": W4A16}, "mamba2", shape={"intermediate_size": 384}),
        **{name: Model({"": W8A16}, name) for name in ("opt", "mistral3", "qwen3_5")},
        # Its other block attends to images, and is not in the checkpoint.
        "mllama": Model({r"language_model\.layers\.0\.": W8A16}, "mllama"),
    },
    "nvfp4": {
        **{name: Model({"": NVFP4A16}, name) for name in ("llama", "phi3")},
        **{n: Model({"": NVFP4A16}, n, in_transformers=False) for n in ("mixtral", "qwen3_moe")},
        "float16": Model({"": NVFP4A16}, dtype=torch.float16),
        "signed-scales": Model({"": like(NVFP4A16, weight_scale_precision="signed_float_scale")}),
        "mixed": Model({"mlp": NVFP4A16, "": W8A16}),
    },
    "experts": {
        **{name: Model({"": W8A16}, name) for name in TYPES_WITH_EXPERTS},
        "mixed": Model({r"\.experts": W4_SYMMETRIC, "": W8A16}, "mixtral"),
        "zero-points": Model({"": W4A16}, "qwen2_moe", shape=_SHARED_EXPERT, in_transformers=False),
        "float": Model({"attn": W8A16}, "mixtral", in_transformers=False),
    },
}


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """The live models of a batch, by their converted folders. One process loads a whole batch."""
    models = {}
    for name, case in BATCHES[request.param].items():
        folder, model = tmp_path_factory.mktemp(name), case.build()
        export(model, folder / "brevitas", tiny_processor(model))
        with (folder / "printed.txt").open("w", encoding="utf-8") as file, redirect_stdout(file):
            assert convert(folder / "brevitas", folder / "converted") == 0, name
        shutil.rmtree(folder / "brevitas")
        torch.save(TOKENS, folder / "tokens.pt")
        models[folder / "converted"] = case, model
    return models


@pytest.mark.full(but=["usual"])
@pytest.mark.parametrize("converted", BATCHES, indirect=True)
@torch.no_grad()
def test_transformers_alone_gives_brevitas_log_probabilities(converted):
    models = {folder: model for folder, (case, model) in converted.items() if case.in_transformers}
    subprocess.run(
        [sys.executable, "-P", ROOT / "tests/support/stock_transformers.py", *models], check=True
    )
    for folder, model in models.items():
        expected = model(TOKENS).logits.float().log_softmax(-1)
        assert torch.equal(torch.load(folder.parent / "log_probabilities.pt"), expected), folder


# What vLLM says of a format that the device has no kernel for, by whether it is NVFP4.
NO_KERNEL = {True: "Marlin FP4 not available", False: "Failed to find a kernel"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def brevitas_weight(model, name):
    parent, _, own = name.rpartition(".")
    layers = (model.get_submodule(f"{parent}.{part}") for part in FUSED.get(own, [own]))
    return torch.cat([layer.quant_weight().value for layer in layers])


def sorted_values(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).sort().values


def load_in_vllm_alone(gpu, *arguments):
    command = [sys.executable, "-m", "tests.support.stock_vllm", gpu, *arguments]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.full
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("converted", BATCHES, indirect=True)
@torch.no_grad()
def test_vllm_alone_loads_brevitas_weights(converted, gpu):
    load_in_vllm_alone(gpu, *converted)
    for folder, (case, model) in converted.items():
        layers = torch.load(folder.parent / "vllm.pt")
        printed = (folder.parent / "printed.txt").read_text(encoding="utf-8")
        unserved = re.findall(f"has no kernel for (.*) on an? {gpu}", printed)
        if unserved:
            # vLLM stops at the first layer that it cannot serve.
            messages = {NO_KERNEL["NVFP4" in scheme.upper()] for scheme in unserved}
            assert any(message in layers for message in messages), (folder, layers)
            continue
        assert isinstance(layers, dict), (folder, layers)
        loaded = {name: weight for name, (_, weight) in layers.items() if weight is not None}
        live = {n: x for n, x in model.named_modules() if hasattr(x, "quant_weight")}
        assert (len(loaded) < len(layers)) == any(".experts." in name for name in live), folder
        dense = (x for n, x in live.items() if not re.search(r"\.experts\.|_expert_gate", n))
        expected = sorted_values(layer.quant_weight().value for layer in dense)
        assert torch.equal(sorted_values(loaded.values()), expected), folder
        # vLLM has other names and orders of rows for other types, so there only the values count.
        if case.architecture in ("llama", "qwen2"):
            for name, weight in loaded.items():
                assert torch.equal(weight, brevitas_weight(model, name)), (folder, name)
        if case.rows == {"": NVFP4A16}:
            # The other back ends for NVFP4 experts quantize their inputs.
            assert {x for x, weight in layers.values() if weight is None} <= {"MARLIN", "HUMMING"}
        if case.rows == {"": W4A16} and gpu == "A100":
            assert {kernel for kernel, _ in layers.values()} <= {"MarlinLinearKernel", "MARLIN"}


@pytest.mark.full
def test_on_a_simulated_h100_the_kernels_are_those_that_are_printed(tmp_path, capsys):
    def kernels(*options):
        load_in_vllm_alone("H100", tmp_path / "out", *options)
        return {kernel for kernel, _ in torch.load(tmp_path / "vllm.pt").values()}

    shape = {"hidden_size": 384, "intermediate_size": 128, "num_key_value_heads": 4}
    export(one_block({"attn": W4A16, "experts": W8A16}, "mixtral", **shape), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    advised = re.findall(r"(--\w+-backend) (\w+)", capsys.readouterr().out)
    usual, as_advised = kernels(), kernels(*map("=".join, advised))
    assert as_advised == {"MarlinLinearKernel", "MARLIN"}
    assert usual == {"MacheteLinearKernel", "HUMMING"}
