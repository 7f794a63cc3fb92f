"""`convert --to compressed-tensors`, compared with the live Brevitas model."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace

import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.written_files import WRITTEN
from brevitas_vllm.cli import main
from brevitas_vllm.exporting.compressed_tensors import convert as conversion
from brevitas_vllm.exporting.compressed_tensors.model_types import TYPES_WITH_EXPERTS
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.presets import FORMATS, mx
from brevitas_vllm.refusals.compressed_tensors import COMPRESSED_TENSORS
from brevitas_vllm_fixtures.algorithms import Rotate, correct_bias, low_rank, smooth
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from brevitas_vllm_fixtures.quantized_scales import QUANTIZED_SCALES, constant, scales_by
from brevitas_vllm_fixtures.schemes import EMBEDDINGS, FEATURES, SCHEMES
from tests.support import ROOT
from tests.support.scripts import with_attention
from tests.support.simulated.gpus import GPUS

pytestmark = pytest.mark.filterwarnings("ignore:Besides any embedding and head")

TOKENS = torch.randint(3, 300, (2, 16), generator=torch.Generator().manual_seed(0))


def weights(**settings):
    return LayerQuantization({f"weight_{key}": value for key, value in settings.items()})


def like(row, **settings):
    return replace(row, settings=row.settings | settings)


W4A16, W8A16 = SCHEMES["w4a16"], SCHEMES["w8a16"]
FP8 = weights(quant_format="float_ocp_e4m3")
NVFP4A16 = QUANTIZED_SCALES["e4m3-weight-scales"]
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


def convert(source, target, *options):
    return main(["convert", str(source), "--to=compressed-tensors", "-o", str(target), *options])


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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


def one_block(rows, architecture="llama", more=(), dtype=torch.bfloat16, **shape):
    model = prepare(tiny_model(architecture, dtype, 1, **shape))
    names = (*linear_names(model), *more)
    plan = {name: row for key, row in rows.items() for name in names if re.search(key, name)}
    return apply_plan(model, plan)


@pytest.fixture(scope="module")
def checkpoint(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a16")
    export(one_block({"attn": W4A16}), folder, AutoTokenizer.from_pretrained(source))
    (folder / "LICENSE").write_text("The model's licence", encoding="utf-8")
    return folder


def test_what_is_written_and_printed(checkpoint, tmp_path, capsys):
    assert convert(checkpoint, tmp_path / "out") == 0
    printed = capsys.readouterr().out
    assert "4 layers of uint4 per 128: written as int4 in groups of 64 with zero-points" in printed
    assert re.search("Proved: .* weight .*\nNot proved: what an engine computes", printed)
    assert re.search("Machete, which rounds weights .*\n.* Humming adds partial sums", printed)
    names = {file.name for file in (tmp_path / "out").iterdir()}
    assert names == {file.name for file in checkpoint.iterdir()} - {"brevitas"}
    for name in names - {"config.json", "model.safetensors", WRITTEN}:
        assert (tmp_path / "out" / name).read_bytes() == (checkpoint / name).read_bytes()
    config = json.loads((tmp_path / "out/config.json").read_bytes())["quantization_config"]
    floats = [f"model.layers.0.mlp.{part}_proj" for part in ("down", "gate", "up")]
    assert sorted(config["ignore"]) == ["lm_head", *floats]


@pytest.mark.full(but=["float32"])
@pytest.mark.parametrize(
    ("rows", "dtype", "caveat"),
    [
        ({"o_proj": W8A16}, torch.float32, "would round this float32 model"),
        ({"o_proj": weights(bit_width=3)}, torch.bfloat16, "does not take int3 per channel"),
        ({"o_proj": W4A16, "down_proj": W8A16}, torch.bfloat16, "fails on zero-points in a"),
    ],
    ids=["float32", "int3", "mixed"],
)
def test_a_caveat_is_printed(rows, dtype, caveat, tmp_path, capsys):
    export(one_block(rows, dtype=dtype), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert caveat in capsys.readouterr().out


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


@pytest.mark.full(but=["96-32"])
@pytest.mark.parametrize(("width", "group_size"), [(96, 32), (512, 64)])
def test_experts_with_a_scale_per_channel_are_written_in_groups(width, group_size, tmp_path):
    shape = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 4}
    export(one_block({"": W8A16}, "mixtral", **shape), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    tensors = load_file(tmp_path / "out/model.safetensors")
    groups = {(".experts." in n, x.shape[1]) for n, x in tensors.items() if n.endswith("_scale")}
    assert groups == {(True, width // group_size), (False, 1)}


def _far_apart(factor):
    """NVFP4, with keys whose weights and global scale are larger than the others' by `factor`."""
    model = tiny_model("llama", torch.bfloat16, 1)
    model.model.layers[0].self_attn.k_proj.weight.data *= factor
    large = like(NVFP4A16, weight_kwargs=scales_by(constant(448 * 2.0**-9 * factor)))
    names = (name for name in linear_names(model) if "attn" in name)
    return apply_plan(model, {name: large if "k_proj" in name else NVFP4A16 for name in names})


@pytest.mark.full
def test_nvfp4_experts_get_a_warning_about_transformers(tmp_path, capsys):
    export(one_block({"experts": NVFP4A16}, "mixtral"), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert "leaves out the global scales of NVFP4 experts" in capsys.readouterr().out


def test_fused_nvfp4_layers_share_a_global_scale(tmp_path, capsys):
    export(_far_apart(32), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert "4 layers of e2m1 per 16: written as NVFP4A16" in capsys.readouterr().out
    tensors = load_file(tmp_path / "out/model.safetensors")
    scales = {
        float(tensors[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"]) for x in "qkv"
    }
    assert len(scales) == 1


@torch.no_grad()
def test_brevitas_own_export_converts_in_one_step(tmp_path):
    model = one_block({"o_proj": W4A16})
    expected = model(TOKENS).logits
    brevitas_export(model, tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, expected)


def _o_proj(row):
    return lambda: one_block({"o_proj": row})


_TOWER = "model.visual.blocks.0.mlp.fc1"
_MXFP4 = LayerQuantization(FORMATS["mxfp4"] | {"input_bit_width": None})
# By the row of the table: a model, and a part of the message.
REFUSED = {
    "activations": (
        _o_proj(SCHEMES["w8a8"]),
        "inputs are quantized .* activation codes would differ",
    ),
    "activations/output": (_o_proj(FEATURES["output-static"]), "its outputs are quantized"),
    "attention": (
        lambda: with_attention("llama", "kv-fp8"),
        "self_attn: its attention is quantized",
    ),
    "transform": (_o_proj(replace(W8A16, before=(Rotate(),))), "goes through a rotation by 192"),
    "transform/multiplier": (_o_proj(replace(W8A16, before=(smooth,))), "through a multiplier"),
    "low-rank": (_o_proj(replace(W8A16, after=(low_rank,))), "o_proj: .* no low-rank branch"),
    "added-bias": (
        lambda: one_block({"o_proj": replace(W8A16, after=(correct_bias,))}, attention_bias=False),
        "the one that Brevitas added",
    ),
    "outside-blocks": (lambda: one_block({"head": W8A16}, more=["lm_head"]), "a quantized head"),
    "outside-blocks/embedding": (
        lambda: one_block({"embed": EMBEDDINGS["embedding-int8"]}, more=["model.embed_tokens"]),
        "a quantized embedding",
    ),
    "outside-blocks/tower": (lambda: one_block({"visual": W8A16}, "qwen2_vl", [_TOWER]), "tower"),
    "conv1d": (lambda: one_block({"c_fc": W8A16}, "gpt2"), "c_fc: it is a Conv1D"),
    "model-type": (lambda: one_block({"mlp": W8A16}, "bloom"), "This bloom model"),
    "model-type/qwen": (lambda: one_block({"mlp": W8A16}, "qwen"), "would use random weights"),
    "experts": (lambda: one_block({"experts": W8A16}, "gpt_oss"), "the experts of gpt_oss"),
    "wide-integers": (_o_proj(weights(bit_width=9)), "its weights are int9"),
    "fractional-zero-point": (_o_proj(weights(quant_type="asym")), "would shift the weights"),
    "zero-point-rows": (lambda: one_block({"up": W4A16}, intermediate_size=36), "its 36 outputs"),
    "group-dimension": (_o_proj(FEATURES["groups-dim0"]), "run along the outputs"),
    "group-size": (lambda: one_block({"down": W4A16}, intermediate_size=240), "240 inputs in"),
    "expert-inputs": (
        lambda: one_block({"experts": W8A16}, "mixtral", intermediate_size=48),
        "down_proj: it has 48 inputs",
    ),
    "minifloat-groups": (_o_proj(_MXFP4), "e2m1 per 32"),
    "nvfp4-inputs": (lambda: one_block({"down": NVFP4A16}, intermediate_size=40), "has 40 inputs"),
    "unquantized-scales": (
        _o_proj(like(NVFP4A16, weight_kwargs={})),
        "more than the 4 significant",
    ),
    "scale-range": (lambda: _far_apart(1 << 15), "[qv]_proj: it has the scale .* in .*k_proj"),
    "minifloat": (_o_proj(weights(quant_format="float_fnuz_e4m3")), "up to 240"),
    "fp8-experts": (lambda: one_block({"experts": FP8}, "mixtral"), "only with quantized inputs"),
    "mixed-fused": (lambda: one_block({"q_proj": W8A16}), "in float, and .*q_proj int8 per"),
    "mixed-fused/experts": (
        lambda: one_block({"experts": W8A16, "experts.1.down": weights(bit_width=4)}, "mixtral"),
        "experts.1.down_proj: it would be int4 in groups of 32",
    ),
    # The library cannot unpack 4-bit zero-points that fill just one word.
    "decompression": (lambda: one_block({"up|gate": W4A16}, intermediate_size=8), "it fails with"),
}


def test_every_row_of_the_table_has_a_model():
    assert {f"ct-{name.partition('/')[0]}" for name in REFUSED} == COMPRESSED_TENSORS.keys()


@pytest.mark.full(but=["activations", "fractional-zero-point", "mixed-fused"])
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_what_would_differ_and_leaves_nothing(name, tmp_path, capsys):
    build, message = REFUSED[name]
    model = build()
    export(model, tmp_path / "in", tiny_processor(model))
    capsys.readouterr()
    assert convert(tmp_path / "in", tmp_path / "out") == 2
    printed = capsys.readouterr().err
    assert re.search(message, printed)
    assert COMPRESSED_TENSORS[f"ct-{name.partition('/')[0]}"].way_out in printed
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


_LAYER = "model.layers.0.self_attn.v_proj"


def _flip_a_bit(name):
    def fault(tensors, _):
        tensors[name].view(torch.uint8).view(-1)[-2] ^= 1

    return fault


FAULTS = {
    "code": (_flip_a_bit(f"{_LAYER}.weight_packed"), "v_proj.weight: .* 1 of its"),
    "scale": (_flip_a_bit(f"{_LAYER}.weight_scale"), "v_proj.weight: .* values differ"),
    "zero-point": (_flip_a_bit(f"{_LAYER}.weight_zero_point"), "v_proj.weight: .* 64 of its"),
    "float": (_flip_a_bit("model.norm.weight"), "model.norm.weight: .* 1 of its"),
    "lost": (lambda tensors, _: tensors.pop("model.norm.weight"), "norm.weight: .* is missing"),
    "stray": (lambda tensors, _: tensors.update(x=torch.ones(1)), "x: .* belongs to no layer"),
    "ignored": (lambda _, config: config["ignore"].append(_LAYER), "v_proj.weight: .* is missing"),
    "not-ignored": (lambda _, config: config["ignore"].remove("lm_head"), "lm_head: .* quantizes"),
    "symmetric": (
        lambda _, config: config["config_groups"]["group_0"]["weights"].update(symmetric=True),
        "values differ",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_proof_finds_a_fault_in_the_files(name, checkpoint, tmp_path, monkeypatch, capsys):
    (fault, message), write_config = FAULTS[name], conversion.write_config

    def write_with_fault(config, folder):
        file = folder / "model.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        fault(tensors, config["quantization_config"])
        save_file(tensors, file)
        write_config(config, folder)

    monkeypatch.setattr(conversion, "write_config", write_with_fault)
    assert convert(checkpoint, tmp_path / "out") == 2
    assert re.search(message, capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == []


def test_only_our_own_result_is_replaced_and_only_on_success(checkpoint, tmp_path, monkeypatch):
    out, decompress = tmp_path / "out", PackedQuantizationCompressor.decompress
    assert convert(checkpoint, out) == 0
    assert convert(checkpoint, out) == 2
    assert convert(checkpoint, checkpoint, "--overwrite") == 2
    assert convert(checkpoint, out, "--overwrite") == 0
    before = files_of(tmp_path)
    with monkeypatch.context() as patch:
        doubled = lambda *given: {"weight": 2 * decompress(*given)["weight"]}  # noqa: E731
        patch.setattr(PackedQuantizationCompressor, "decompress", doubled)
        assert convert(checkpoint, out, "--overwrite") == 2
    assert files_of(tmp_path) == before
    config = json.loads((out / "config.json").read_bytes())
    del config["converted_by"]
    (out / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (out / WRITTEN).unlink()
    assert convert(checkpoint, out, "--overwrite") == 2


def test_bad_usage_is_named(checkpoint, source, tmp_path, monkeypatch, capsys):
    assert convert(checkpoint, tmp_path / "out", "--scaling-min-val=0") == 2
    assert "--scaling-min-val is only for Brevitas' own export" in capsys.readouterr().err
    assert convert(source, tmp_path / "out") == 2
    assert "is not a brevitas-vllm checkpoint" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert convert(checkpoint, tmp_path / "out") == 2
    assert "Install the `compressed-tensors` extra" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
