"""Reading other methods' checkpoints, and the commands that take them."""

import json
import shutil

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.methods import METHODS
from brevitas_vllm.methods.activations import quantizer_of
from brevitas_vllm.verification.run import default_reference
from brevitas_vllm.verification.server.verify import verify_url
from brevitas_vllm_fixtures.methods import CHECKPOINTS, METHOD_FORMATS, WITNESS
from tests.support.damage import config_of, tensors_of
from tests.support.servers import serving_tiny

CPU, K_PROJ = torch.device("cpu"), "model.layers.0.self_attn.k_proj"
SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(CHECKPOINTS / name, tmp_path / name)


def test_the_suite_has_a_checkpoint_of_each_method():
    assert {folder.name for folder in CHECKPOINTS.iterdir()} == METHOD_FORMATS.keys()
    assert {open_checkpoint(CHECKPOINTS / name).method for name in METHOD_FORMATS} == METHODS.keys()


ALIKE = [
    x
    for x, row in METHOD_FORMATS.items()
    if (row.architecture, row.is_wide) == ("qwen3_moe", False)
]


@pytest.mark.parametrize("name", ALIKE)
def test_each_format_decodes_to_the_model_that_the_tools_were_given(name):
    expected = open_checkpoint(CHECKPOINTS / "quark_fp8_channel").method_layers
    for key, layer in open_checkpoint(CHECKPOINTS / name).method_layers.items():
        weight, error = expected[key].dequantize(CPU), 0.05 if layer.weights.num_bits == 8 else 0.15
        assert (layer.dequantize(CPU) - weight).norm() < error * weight.norm(), key


@pytest.mark.parametrize(
    "name", [name for name, row in METHOD_FORMATS.items() if row.tool == "Quark"]
)
def test_quark_s_layers_are_read_as_its_own_package_computes_them(name):
    outputs = torch.load(CHECKPOINTS / name / WITNESS)
    x, layers = outputs.pop("input"), open_checkpoint(CHECKPOINTS / name).method_layers
    assert len(outputs) == 2
    for layer, expected in outputs.items():
        values, _ = quantizer_of(layers[layer], torch.zeros(len(x), dtype=torch.int64))(x)
        ours = values @ layers[layer].dequantize(CPU).T
        # Quark rounds its weights and scales to bfloat16. Another code would be 3% or more away.
        assert (ours - expected).norm() < 2**-7 * expected.norm()


def test_an_engine_s_codes_may_flip_only_at_a_tie():
    layer = open_checkpoint(CHECKPOINTS / "ct_fp8_channel_kv").method_layers[K_PROJ]
    x = torch.tensor([[448.0, 17.0, 17.01, 16.0, 0.0]])
    values, flips = quantizer_of(layer, torch.zeros(1, dtype=torch.int64))(x)
    assert values.tolist() == [[448, 16, 18, 16, 0]]
    assert flips.round().tolist() == [[0, 2, 0, 0, 0]]


def test_fp8_blocks_may_be_cut_short(copy_of):
    """DeepSeek's `kv_a_proj_with_mqa` has four and a half."""
    whole = open_checkpoint(folder := copy_of("fp8_block")).method_layers[K_PROJ].dequantize(CPU)
    with tensors_of(folder / "model.safetensors") as tensors:
        tensors[f"{K_PROJ}.weight"] = tensors[f"{K_PROJ}.weight"][:192].clone()
    assert torch.equal(open_checkpoint(folder).method_layers[K_PROJ].dequantize(CPU), whole[:192])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct_w4a16", {"transform_config": {"config_groups": {}}}, "it has a transform_config"),
        ("ct_w4a16", {"config_groups": {"a": {"targets": 3}}}, "is no compressed-tensors checkp"),
        ("ct_w4a16", {"config_groups": {}}, "scales, but no scheme"),
        ("ct_w8a8", {"kv_cache_scheme": {"num_bits": 4}}, "a KV cache that is not static FP8"),
        ("ct_w4a16", {"quant_method": "gptq"}, "no gptq checkpoint: it has no quantized tensor"),
        ("fp8_static", {"activation_scheme": "dynamic"}, "input_scale: it has a tensor that is no"),
        ("fp8_dynamic", {"activation_scheme": "static"}, "input_scale is missing"),
        ("fp8_block", {"expert_dtype": "fp4"}, "experts in fp4"),
        ("modelopt_fp8", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("awq", {"version": "gemv"}, "in the layout gemv"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "checkpoint_format gptq_v2"),
        ("gptq", {"desc_act": True}, "(desc_act)"),
        (
            "quark_int8",
            {"global_quant_config": {"weight": {"dtype": "int8", "qscheme": "per_tensor"}}},
            "Quark's int8 per_tensor",
        ),
        ("quark_fp8", {"export": {}}, "has no 'weight_format'"),
    ],
)
def test_what_has_no_reference_is_refused_by_name(copy_of, capsys, name, change, message):
    with config_of(folder := copy_of(name)) as config:
        config["quantization_config"] |= change
    assert main(["inspect", str(folder)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert not ("no reference" in error and "damaged" in error)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scale: scale[:-1].clone(), "cannot be decoded"),
        (lambda scale: scale * torch.nan, "has values that are not finite"),
    ],
)
def test_a_damaged_scale_is_refused_by_its_layer(copy_of, damage, message):
    with tensors_of((folder := copy_of("ct_w4a16")) / "model.safetensors") as tensors:
        tensors[f"{K_PROJ}.weight_scale"] = damage(tensors[f"{K_PROJ}.weight_scale"])
    with pytest.raises(RefusedError, match=f"{K_PROJ}.* {message}"):
        open_checkpoint(folder).load_model()


def test_modelopt_s_older_layout_is_not_taken_for_a_float_model(copy_of):
    with config_of(folder := copy_of("modelopt_nvfp4")) as config:
        del config["quantization_config"]
    assert len(open_checkpoint(folder).method_layers) == 23


def test_inspect_shows_schemes_and_departures(capsys):
    assert main(["inspect", str(CHECKPOINTS / "ct_fp8_channel_kv")]) == 0
    out = capsys.readouterr().out
    assert "quantized with compressed-tensors\nSize: 0.5 MB\nThe KV cache is FP8." in out
    assert "FP8 per channel weights, dynamic FP8 per token inputs:" in out
    assert "float-activations: vLLM leaves" in out
    assert main(["inspect", "--json", str(CHECKPOINTS / "gptq")]) == 0
    assert json.loads(capsys.readouterr().out)["departures"] == {}


@pytest.mark.usefixtures("verify_on_shared_engines")
def test_some_blocks_can_be_verified_alone(copy_of):
    with config_of(folder := copy_of("modelopt_nvfp4")) as config:
        config["quantization_config"]["ignore"].append("model.layers.2*")
    report = verify(folder, workloads="short", blocks=1, engine_args=SMALL_CACHE)
    assert report.passed
    assert "the experts of block 1" in {each.site for each in report.findings}


@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.parametrize(
    ("declared", "cache", "described"),
    [
        (False, "fp8", "and keys and values in FP8"),
        (True, "bfloat16", "and without the checkpoint's FP8 KV cache"),
    ],
)
def test_the_reference_has_the_kv_cache_that_the_user_asks_for(copy_of, declared, cache, described):
    with config_of(folder := copy_of("ct_fp8_channel_kv")) as config:
        if not declared:
            del config["quantization_config"]["kv_cache_scheme"]
    arguments = SMALL_CACHE | {"kv_cache_dtype": cache, "quantization": "compressed-tensors"}
    report = verify(folder, workloads="short", engine_args=arguments)
    assert report.passed
    assert report.setting["Reference"].endswith(described)


@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.parametrize(
    ("arguments", "message", "key"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "Cannot verify with kv_cache_dtype='fp8_e5m2'", None),
        (
            {"worker_extension_cls": "tests.support.method_kernels.AttendsInFp8"},
            "CUSTOM rounds the queries and the probabilities to FP8",
            "fp8-attention",
        ),
    ],
)
def test_attention_that_has_no_reference_is_refused(arguments, message, key):
    with pytest.raises(RefusedError, match=message) as refused:
        verify(CHECKPOINTS / "ct_fp8_channel_kv", engine_args=SMALL_CACHE | arguments)
    assert refused.value.key == key


def test_blocks_for_speculation_do_not_take_the_place_of_the_model_s(copy_of):
    with tensors_of((folder := copy_of("fp8_block")) / "model.safetensors") as tensors:
        experts = {name: x.clone() for name, x in tensors.items() if ".experts." in name}
        tensors |= {name.replace("model.", "mtp.", 1): x for name, x in experts.items()}
    model = default_reference(open_checkpoint(folder)).model
    assert model.model.layers[1].mlp.experts[0].up_proj.name.startswith("model.")


def test_stacked_codes_are_not_taken_for_float_weights(copy_of):
    with tensors_of((folder := copy_of("fp8_block")) / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.experts.down_proj"] = tensors[f"{K_PROJ}.weight"][None].clone()
    with pytest.raises(RefusedError, match=r"experts\.down_proj: it has a tensor that is no part"):
        open_checkpoint(folder)


def test_what_older_tools_and_other_publishers_write_gives_the_same_layers(copy_of):
    def layers(folder):
        found = open_checkpoint(folder).method_layers.items()
        return {name: (x.shape, x.scheme, x.input_scale) for name, x in found}

    with config_of(older := copy_of("ct_w8a8")) as config:
        settings = config["compression_config"] = config.pop("quantization_config")
        settings |= {"quant_method": "compressed_tensors", "sparsity_config": {"format": "dense"}}
        settings["config_groups"]["group_0"]["weights"]["group_size"] = -1
    with tensors_of((mistral := copy_of("fp8_static")) / "model.safetensors") as tensors:
        tensors[f"{K_PROJ}.activation_scale"] = tensors.pop(f"{K_PROJ}.input_scale")
        tensors["model.vision_tower.q_proj.input_max"] = torch.ones(())
    assert layers(older) == layers(CHECKPOINTS / "ct_w8a8")
    assert layers(mistral) == layers(CHECKPOINTS / "fp8_static")


@pytest.mark.full
def test_a_server_is_consistent_with_its_checkpoint_and_not_with_another():
    with serving_tiny(CHECKPOINTS / "gptq") as url:
        assert verify_url(CHECKPOINTS / "gptq", url, workloads=["long"])
        assert verify_url(CHECKPOINTS / "awq", url, workloads=["long"]).failures
    with serving_tiny(CHECKPOINTS / "modelopt_fp8") as url:
        report = verify_url(CHECKPOINTS / "modelopt_fp8", url, accept=["fp8-requantized"])
    assert not report.failures
    assert "open to these departures: float-activations." in str(report)


def test_a_server_is_not_checked_if_a_scale_depends_on_its_batches():
    with pytest.raises(RefusedError, match="has a dynamic per-tensor scale"):
        verify_url(CHECKPOINTS / "fp8_dynamic", "http://127.0.0.1:1")
