import json
import subprocess
import sys
import warnings

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.headers import CheckpointHeaders
from brevitas_vllm.checkpoint.tp_sizes import tp_sizes
from brevitas_vllm.cli import main
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.errors import EngineError
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm_fixtures.building import apply_plan, quantized_model
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.support import FROZEN, FROZEN_CHECKPOINTS

DOWN = "model.layers.2.mlp.down_proj"


def test_json(exported, capsys):
    assert main(["inspect", str(exported), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    parameters = tiny_model("llama", torch.bfloat16, 4).num_parameters()
    assert (found["parameters"], found["bytes_in_bf16"]) == (parameters, 2 * parameters)
    assert found["bytes"] == sum(file.stat().st_size for file in exported.rglob("*.safetensors"))
    # Four groups in 480 columns, each with a scale and a zero-point of 16 bits.
    assert found["layers"][DOWN]["bits_per_weight"] == round(4 + 4 * 32 / 480, 3)
    assert found["layers"][DOWN]["scheme"] == "weights uint4 per 128, inputs float"
    head = {"shape": [370, 192], "dtype": "bfloat16", "bytes": 370 * 192 * 2}
    assert found["float_tensors"]["lm_head.weight"] == head
    assert found["tp_sizes"] == [1, 2, 3, 4, 6, 12]


def exported_type(folder, architecture, rows):
    with warnings.catch_warnings(action="ignore"):
        export(quantized_model(architecture, torch.float32, rows), folder)
    return folder


def test_text_folds_the_numbers_of_blocks_and_experts(tmp_path, capsys):
    int8 = SCHEMES["w8a16"]
    exported_type(tmp_path, "mixtral", [int8, int8, FEATURES["float"], int8])
    assert main(["inspect", str(tmp_path)]) == 0
    quantized, floats = " ".join(capsys.readouterr().out.split()).split("In float:")
    assert "model.layers.{0-1,3}.block_sparse_moe.experts.{0-3}.up_proj 8.17 bits" in quantized
    assert "With --enable-expert-parallel: 1, 2, 4" in quantized
    assert "model.layers.2.self_attn.q_proj.weight 0.1 MB" in floats


def inspected(folder, capsys):
    assert main(["inspect", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_shares_are_those_of_the_float_model(tmp_path, capsys):
    """Without `prepare`, and with one block quantized, one only rotated and one left alone."""
    model = tiny_model("qwen2_moe", torch.float32, 3)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    blocks = [[name for name in linear_names(model) if f".{n}." in name] for n in range(3)]
    rotated = "model.layers.1.self_attn.q_proj"
    plan = dict.fromkeys(blocks[0], SCHEMES["w8a16"]) | {rotated: FEATURES["float-rotation"]}
    with pytest.warns(UserWarning, match="of the parameters are in float") as caught:
        export(apply_plan(model, plan), tmp_path)
    assert __file__ in [warning.filename for warning in caught]

    def weights(names):
        return sum(sizes[f"{name}.weight"] for name in names)

    def having(*parts):
        return sum(size for name, size in sizes.items() if any(part in name for part in parts))

    expected = {
        "embedding": having("embed_tokens"),
        "head": having("lm_head"),
        "no_weight_quantizer": weights([rotated]),
        "router": having(".gate."),
        "vector": having("norm", "bias"),
        "experts": having(".experts."),
        "linear": weights({*blocks[1], *blocks[2]} - {rotated}),
    }
    found, total = inspected(tmp_path, capsys), sum(sizes.values())
    assert {key: (x["parameters"], x["share"]) for key, x in found["float_reasons"].items()} == {
        key: (size, size / total) for key, size in expected.items()
    }
    assert found["float_reasons"]["no_weight_quantizer"]["tensors"] == [f"{rotated}.weight"]
    assert (found["parameters"], found["quantized_parameters"]) == (total, weights(blocks[0]))
    assert found["quantized_share"] == weights(blocks[0]) / total


def test_a_tied_head_is_named_and_counted_once(tmp_path, capsys):
    found = inspected(exported_type(tmp_path, "gpt2", [SCHEMES["w8a16"]]), capsys)
    assert found["parameters"] == tiny_model("gpt2", torch.float32, 1).num_parameters()
    assert list(found["float_reasons"]) == ["embedding", "tied_head", "vector"]
    assert main(["inspect", str(tmp_path)]) == 0
    assert "The head, which shares the embedding's weight" in capsys.readouterr().out


@pytest.mark.parametrize("name", FROZEN_CHECKPOINTS)
def test_an_old_checkpoint_has_its_share_without_torch(name):
    folder = FROZEN / name / "checkpoint"
    manifest = json.loads((folder / "config.json").read_text("utf-8"))["quantization_config"]
    layers = [
        x for x in manifest["layers"].values() if "weight" in manifest["schemes"][x["scheme"]]
    ]
    code = "import sys; sys.modules['torch'] = None; from brevitas_vllm.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "inspect", folder, "--json"])
    quantized = sum(layer["rows"] * layer["columns"] for layer in layers)
    assert json.loads(printed)["quantized_parameters"] == quantized


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("mistral", [1, 2, 4, 6, 12]), ("falcon", [1, 2, 3, 4, 6, 12]), ("chatglm", [1, 2, 4, 6, 12])],
)
def test_tp_sizes(tmp_path, architecture, sizes):
    assert (
        tp_sizes(CheckpointHeaders(exported_type(tmp_path, architecture, [SCHEMES["w8a16"]])))
        == sizes
    )


@pytest.mark.full
def test_the_engine_names_a_size_that_vllm_fails_on_in_float_too(engines, tmp_path):
    def serve(folder):
        arguments = {"kv_cache_memory_bytes": 1 << 26}
        engines.run(Job(str(folder), "float32", 3, just(Request([5])), engine_args=arguments))

    tiny_model("mistral", torch.float32, 1).save_pretrained(tmp_path / "float")
    with pytest.raises(EngineError, match="AssertionError"):
        serve(tmp_path / "float")
    with pytest.raises(RefusedError, match=r"the 2 KV heads are not divisible by 3.* 1, 2, 4, 6"):
        serve(exported_type(tmp_path / "ours", "mistral", [SCHEMES["w8a16"]]))
