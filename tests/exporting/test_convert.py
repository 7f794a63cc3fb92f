"""`convert`, on what Brevitas' exporter really writes, against the live model on a real engine."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from brevitas_vllm import prepare
from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.models.names import block_of
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.presets import FORMATS, both, mx
from brevitas_vllm.quantization.recipe import read_recipe, run_recipe
from brevitas_vllm_fixtures.algorithms import correct_bias, gptq, learn_rounding, low_rank, smooth
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.quantized_scales import E2M1, QUANTIZED_SCALES
from brevitas_vllm_fixtures.refusals import REFUSED_MODELS
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES, STATIC
from tests.support.comparing import failures
from tests.support.damage import cut, in_json, in_weights
from tests.support.texts import TEXT

FP8, MXFP4 = FORMATS["fp8"], FORMATS["mxfp4"]
TENSOR = {"weight_quant_granularity": "per_tensor"}
W4 = {"weight_bit_width": 4, "weight_quant_granularity": "per_group"}
ASYM = {"weight_quant_type": "asym"}
GROUPS = {"input_bit_width": 8, "input_quant_granularity": "per_group"}
FNUZ = both(quant_format="float_fnuz_e4m3", bit_width=8)
# Each of these needs no option.
PLAIN = [
    *(SCHEMES[name] for name in ("w8a8-static", "w8a8-static-asym", "fp8-static", "mxint8")),
    *(SCHEMES[name] for name in ("w8a16", "w4a16", "fp8", "mxfp4", "mxfp8", "w4a8-groups")),
    *(FEATURES[name] for name in ("float", "groups-dim0", "smoothquant", "output-static")),
    *(FEATURES[name] for name in ("scale-ceil", "scale-round", "int32-bias")),
    LayerQuantization(STATIC),
    LayerQuantization(W4 | {"weight_group_size": 128}),
    LayerQuantization(W4 | ASYM),
    LayerQuantization(W4 | {"weight_bit_width": 3}),
    LayerQuantization(FNUZ | STATIC | TENSOR),
    LayerQuantization(FNUZ),
    LayerQuantization(mx("float_ocp_e3m2", 6)),
    LayerQuantization(mx("float_ocp_e2m3", 6)),
    LayerQuantization(MXFP4 | {"input_bit_width": None}),
    LayerQuantization(MXFP4 | both(group_size=50)),
    LayerQuantization(MXFP4 | both(scale_precision="signed_float_scale")),
    LayerQuantization(FP8 | both(quant_granularity="per_group")),
    LayerQuantization(both(quant_format="float_ocp_e5m2", bit_width=8) | STATIC | TENSOR),
    LayerQuantization(
        both(quant_format="float_e4m3", bit_width=8) | {"input_scale_type": "no_scale"}
    ),
    LayerQuantization(FP8 | {"input_scale_precision": "po2_scale"}),
    LayerQuantization(both(quant_format="float_ocp_e2m3", bit_width=6)),
    LayerQuantization(GROUPS | {"input_quant_type": "asym"}),
    LayerQuantization(GROUPS | W4 | both(bit_width=4, scale_precision="signed_float_scale")),
    LayerQuantization(MXFP4, after=(gptq,)),
    LayerQuantization(mx("int", 4), after=(gptq,)),
    LayerQuantization(W4 | STATIC, after=(gptq,)),
    LayerQuantization(W4 | STATIC, before=(smooth,), after=(low_rank,)),
    LayerQuantization(W4 | ASYM, after=(learn_rounding,)),
    LayerQuantization(W4, after=(correct_bias,)),
]
# Two ranks cut a group of the MLP's width.
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}


def quantized(architecture, dtype, rows, ends=(), **shape):
    """Each row has a column-parallel and a row-parallel layer."""
    model = prepare(tiny_model(architecture, dtype, -(-len(rows) // 2), **SMALL | shape))
    plan = {
        name: rows[(2 * block_of(name) + ("attn" not in name)) % len(rows)]
        for name in linear_names(model)
    }
    return apply_plan(model, plan | dict(ends))


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(export, *options, status=0):
        capsys.readouterr()
        assert main(["convert", str(export), "-o", str(tmp_path / "out"), *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return convert


@pytest.fixture
def check(engines, convert, tmp_path):
    def check(model, *options, **exporting):
        printed = convert(brevitas_export(model, tmp_path / "export", **exporting), *options)
        assert "Not exact" not in printed
        assert Checkpoint(tmp_path / "out").dtype == model.dtype
        assert list(map(str, failures(engines, model, tmp_path / "out")))[:9] == []
        return printed

    return check


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_the_files_settle_needs_no_option(check, dtype):
    printed = check(
        quantized("llama", dtype, PLAIN, {"lm_head": LayerQuantization(STATIC)}), shard_size="1MB"
    )
    assert f"Assumed the dtype {str(dtype).removeprefix('torch.')}" in printed
    assert "no tokenizer" in printed


def test_it_says_what_stays_in_float(convert, tmp_path):
    plain = tiny_model("llama", torch.float32, 1, **SMALL)
    total, block = plain.num_parameters(), plain.model.layers[0]
    attention, mlp = (
        sum(p.numel() for p in part.parameters() if p.ndim == 2) / total
        for part in (block.self_attn, block.mlp)
    )
    model = quantized("llama", torch.float32, [SCHEMES["w8a16"], FEATURES["float"]])
    printed = convert(brevitas_export(model, tmp_path / "export"))
    assert f"MB).\n{attention:.1%} of the {total:,} parameters are" in printed
    assert f"{mlp:.1%}  Linear layers that Brevitas did not quantize" in printed


FLOORED = {f"{side}_kwargs": {"float_to_int_impl_type": "floor"} for side in ("weight", "input")}
E5M2 = both(quant_format="float_fnuz_e5m2", bit_width=8)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([MXFP4 | {"scale_rounding_func_type": "midmax"}], "--scale-rounding=midmax"),
        ([W4 | STATIC | FLOORED], "--weight-rounding=floor --input-rounding=floor"),
        ([E5M2], "--input-format=float_fnuz_e5m2"),
        ([GROUPS | {"input_kwargs": {"signed": False}}], "--symmetric-unsigned"),
        ([MXFP4 | {"scaling_min_val": 1.5}], "--scaling-min-val=1.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_settles_what_the_files_do_not(check, rows, options):
    check(quantized("llama", torch.bfloat16, list(map(LayerQuantization, rows))), *options.split())


@pytest.mark.parametrize(
    ("settings", "after"), [(TENSOR, ()), (mx("int", 4) | {"input_bit_width": None}, (gptq,))]
)
def test_a_quantized_embedding_under_a_tied_head(check, settings, after):
    ends = {"model.embed_tokens": LayerQuantization(settings)}
    model = quantized("qwen2", torch.bfloat16, [LayerQuantization(settings, after=after)], ends)
    check(model, "--quantized-embedding")


def test_a_tied_and_quantized_head_in_float16(check):
    row = SCHEMES["w8a8-static"]
    check(quantized("qwen2", torch.float16, [row], {"lm_head": replace(row, before=(smooth,))}))


def test_input_quantizers_that_stayed_in_float32(check):
    model = quantized(
        "llama", torch.bfloat16, [FEATURES["float32-scale"], LayerQuantization(MXFP4, cast=False)]
    )
    check(model, "--float32-scales")


@pytest.mark.full(but=["mixtral-shape0"])
@pytest.mark.parametrize(
    ("architecture", "shape"),
    [("mixtral", {"num_key_value_heads": 2}), ("phi3", {"num_key_value_heads": 2}), ("gpt2", {})],
)
def test_other_layouts(check, architecture, shape):
    check(
        quantized(
            architecture, torch.float32, [LayerQuantization(MXFP4), LayerQuantization(W4)], **shape
        )
    )


@pytest.mark.full(but=["gptq", "act_equalization"])
@pytest.mark.parametrize(
    "recipe",
    [
        {"gptq": True, "bias_corr": True},
        {"qronos": True, "rotation": "fused_no_fx", "rotation_orphan_sink": False},
        {"awq_scale": True, "awq_clip": True, "weight_quant_type": "asym", **W4},
        {"act_equalization": "layerwise", "input_bit_width": 8, "act_calibration": True},
        {"learned_round": "identity", "learned_round_iters": 2, "gpxq_block_name": "model.layers"},
    ],
    ids=lambda recipe: next(iter(recipe)),
)
def test_what_brevitas_own_pipeline_leaves(check, source, tmp_path, recipe):
    recipe = recipe | {"dtype": "bfloat16", "weight_group_size": 32, "nsamples": 2, "seqlen": 16}
    (tmp_path / "recipe.yml").write_text(yaml.safe_dump(recipe))
    floats, arguments = (
        PretrainedModel(str(source)),
        read_recipe(tmp_path / "recipe.yml", str(source)),
    )
    tokenizer = floats.processor()
    model = run_recipe(*arguments, TEXT, floats.model, tokenizer)
    assert "no tokenizer" not in check(model, tokenizer=tokenizer)
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    model = quantized("llama", torch.bfloat16, [LayerQuantization(E5M2), LayerQuantization(W4)])
    return brevitas_export(model, tmp_path_factory.mktemp("export"))


@pytest.fixture
def export(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "export")


FORMAT = "--input-format=float_fnuz_e5m2"
UP = "model.layers.0.mlp.up_proj"


def test_an_ambiguous_format_names_its_option(convert, intact):
    assert "Name the right one with --input-format" in convert(intact, status=2)


def test_another_dtype_is_said_to_be_inexact(convert, intact, tmp_path):
    assert "Not exact: Brevitas ran in bfloat16" in convert(intact, FORMAT, "--dtype=float16")
    assert Checkpoint(tmp_path / "out").dtype == torch.float16


def test_files_as_an_editor_saves_them_give_the_same_checkpoint(convert, intact, export, tmp_path):
    convert(intact, FORMAT)
    clean = load_file(tmp_path / "out/model.safetensors")
    file = export / "brevitas_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    convert(export, FORMAT, "--overwrite")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), clean, atol=0, rtol=0)


@pytest.mark.parametrize("command", ["inspect", "verify", "quantize --scheme=fp8 -o x"])
def test_other_commands_say_to_convert_it(intact, capsys, command):
    assert main([*command.split(), str(intact)]) == 2
    assert "Convert it first" in capsys.readouterr().err


def in_quantizer(**values):
    return in_json(
        "brevitas_config.json", lambda modules: modules[UP]["weight_quant"].update(values)
    )


def experts_with(row):
    model = prepare(tiny_model("mixtral", torch.float32, 1, **SMALL))
    return apply_plan(model, {name: row for name in linear_names(model) if ".experts." in name})


def test_an_expert_with_an_output_quantizer_is_refused(convert, tmp_path):
    export = brevitas_export(experts_with(FEATURES["output-static"]), tmp_path / "export")
    assert "an expert's output quantizer needs the finished sum" in convert(export, status=2)


def test_experts_keep_their_activation(convert, tmp_path):
    export = brevitas_export(experts_with(SCHEMES["w8a16"]), tmp_path / "export")
    in_json("config.json", lambda config: config.update(hidden_act="gelu"))(export)
    convert(export)
    assert Checkpoint(tmp_path / "out").config["hidden_act"] == "gelu"


def test_an_expert_that_calibration_never_reached_is_refused(convert, tmp_path):
    model = REFUSED_MODELS["unreached-expert"].change(None)
    message = convert(brevitas_export(model, tmp_path / "export"), status=2)
    assert "gate_proj: calibration never reached this layer (6 in all)" in message


ATTENTION = {"model.layers.0.self_attn.attn.v_quant": {"act_quant": {}}}
DAMAGES = {
    "model.safetensors is cut short": cut("model.safetensors"),
    "brevitas_config.json at model.layers.0": cut("brevitas_config.json"),
    f"{UP}.weight is missing": in_weights(lambda t: t.pop(f"{UP}.weight")),
    "model.norm.weight is missing": in_weights(lambda t: t.pop("model.norm.weight")),
    "stray.weight of shape [1] has no": in_weights(
        lambda t: t.update({"stray.weight": torch.ones(1)})
    ),
    "norm.weight has values that are not": in_weights(lambda t: t["model.norm.weight"].div_(0)),
    "but the model in config.json needs": in_json(
        "config.json", lambda c: c.update(hidden_size=32)
    ),
    "num_hidden_layers is 99999": in_json(
        "config.json", lambda c: c.update(num_hidden_layers=99999)
    ),
    "group_size_t is not a whole number of at": in_quantizer(group_size_t=1 << 40),
    "lm_head.bias has shape [3]": in_weights(lambda t: t.update({"lm_head.bias": torch.zeros(3)})),
    "the unknown key colour": in_quantizer(colour=1),
    "scale has shape [1, 1]": in_quantizer(scale=[[1.0]]),
    "neither the rotations of attention": in_json(
        "brevitas_config.json", lambda m: m.update(ATTENTION)
    ),
    "no safetensors file": lambda folder: (folder / "model.safetensors").unlink(),
    "tokenizer.json leads outside": lambda folder: (folder / "tokenizer.json").symlink_to(__file__),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_export_is_refused_and_leaves_nothing(convert, export, tmp_path, cause):
    DAMAGES[cause](export)
    assert cause in convert(export, FORMAT, status=2)
    assert list(tmp_path.iterdir()) == [export]


@pytest.mark.full(but=["e4m3-scales-*"])
@pytest.mark.parametrize(
    ("row", "evidence"),
    [("e4m3-scales", "as NVFP4 has"), ("calibrated-global-scale", "a calibrated quantizer of")],
)
def test_quantized_scales_of_inputs_are_refused(convert, tmp_path, row, evidence):
    model = apply_plan(tiny_model("llama", torch.bfloat16, 1, **SMALL), {UP: QUANTIZED_SCALES[row]})
    assert evidence in convert(brevitas_export(model, tmp_path / "export"), status=2)


@pytest.mark.full
def test_nvfp4s_groups_convert_if_their_scales_are_said_to_be_unquantized(check):
    check(quantized("llama", torch.bfloat16, [LayerQuantization(E2M1)]), "--unquantized-scales")


@pytest.mark.full
def test_quantized_scales_of_weights_convert_unless_they_were_rounded_anew(
    convert, check, tmp_path
):
    rows = [QUANTIZED_SCALES["e4m3-weight-scales"]]
    upcast = brevitas_export(quantized("llama", torch.bfloat16, rows), tmp_path / "upcast")
    assert "Not exact: weight scales look quantized" in convert(upcast)
    shutil.rmtree(tmp_path / "out")
    check(quantized("llama", torch.float32, rows))
