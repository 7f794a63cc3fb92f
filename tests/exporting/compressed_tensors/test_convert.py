"""What `convert --to compressed-tensors` writes and prints, and its proof of the files."""

import json
import re
import sys

import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from brevitas_vllm import export
from brevitas_vllm.checkpoint.written_files import WRITTEN
from brevitas_vllm.exporting.compressed_tensors import convert as conversion
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from tests.support.converting import (
    NVFP4A16,
    TOKENS,
    W4A16,
    W8A16,
    convert,
    far_apart,
    one_block,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Besides any embedding and head")


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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


@pytest.mark.full(but=["96-32"])
@pytest.mark.parametrize(("width", "group_size"), [(96, 32), (512, 64)])
def test_experts_with_a_scale_per_channel_are_written_in_groups(width, group_size, tmp_path):
    shape = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 4}
    export(one_block({"": W8A16}, "mixtral", **shape), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    tensors = load_file(tmp_path / "out/model.safetensors")
    groups = {(".experts." in n, x.shape[1]) for n, x in tensors.items() if n.endswith("_scale")}
    assert groups == {(True, width // group_size), (False, 1)}


@pytest.mark.full
def test_nvfp4_experts_get_a_warning_about_transformers(tmp_path, capsys):
    export(one_block({"experts": NVFP4A16}, "mixtral"), tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out") == 0
    assert "leaves out the global scales of NVFP4 experts" in capsys.readouterr().out


def test_fused_nvfp4_layers_share_a_global_scale(tmp_path, capsys):
    export(far_apart(32), tmp_path / "in")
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
