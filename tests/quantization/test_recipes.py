"""`quantize --config`, through Brevitas' real pipeline."""

import logging
import re
import warnings
from importlib.resources import files

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer

from brevitas_vllm.checkpoint.dtypes import dtype_name
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.recipe import read_recipe
from brevitas_vllm_fixtures.building import apply_plan
from brevitas_vllm_fixtures.models import DTYPES, tiny_model
from brevitas_vllm_fixtures.recipes import RECIPES
from tests.support.texts import TEXT

QUICK = {"nsamples": 2, "seqlen": 16}
W8A8 = "input_bit_width: 8\nact_calibration: true\nnsamples: 2\nseqlen: 16\n"


@pytest.fixture
def quantize(source, tmp_path):
    def quantize(recipe, text=None, output="out"):
        (tmp_path / "recipe.yml").write_bytes(recipe if type(recipe) is bytes else recipe.encode())
        (tmp_path / "text.txt").write_bytes(TEXT.encode() if text is None else text)
        inputs = ["--config", f"{tmp_path}/recipe.yml", "--calibration", f"{tmp_path}/text.txt"]
        return main(["quantize", str(source), *inputs, "-o", str(tmp_path / output)])

    return quantize


def published(name):
    paper, _, stem = name.partition("/")
    folder = files("brevitas_examples") / "papers" / paper
    (file,) = (file for file in folder.iterdir() if file.name.rpartition(".")[0] == stem)
    return yaml.safe_load(file.read_text())


def block_zero(schemes):
    """The quantizers, and the transforms, of each layer."""
    block = {name: scheme for name, scheme in schemes.items() if ".layers.0." in name}
    quantizers = {name: (scheme.weight, scheme.input) for name, scheme in block.items()}
    return quantizers, {name: scheme.transforms for name, scheme in block.items()}


def schemes_of(form, dtype):
    model = tiny_model("llama", dtype, 1)
    apply_plan(model, {name: form.for_layer(name) for name in linear_names(model)})
    return {
        n: export_layer(n, found, dtype)[0].scheme for n, found in QuantModel(model).layers.items()
    }


# One of each way in which the recipes rotate, round and train.
CHECKED = [
    "axe/benchmark-llama3-groupwise",
    "expansion/double_quarot_star",
    "learned_round/learned_round_weight_act",
    "perq/llama3-perq_star-int4",
    "qronos/llama3-w2-hip-magr",
    "qronos/llama3-w4a4-mxfp-spinquant",
]


def one_point_of(settings):
    """The last value of each sweep, with only one of the algorithms that exclude each other."""
    if not all(isinstance(value, list) for value in settings.values()):
        return settings
    point = {key: values[-1] for key, values in settings.items()}
    if point.get("learned_round"):
        return point | {"gptq": False, "qronos": False, "gpxq_block_name": "model.layers"}
    return point | {"gptq": False} if point.get("qronos") else point


@pytest.mark.parametrize("name", RECIPES)
def test_every_published_recipe_is_accepted(tmp_path, name):
    (tmp_path / "recipe.yml").write_text(yaml.safe_dump(one_point_of(published(name))))
    recipe, _ = read_recipe(tmp_path / "recipe.yml", "a-model")
    assert (recipe.model, recipe.dtype) == ("a-model", dtype_name(DTYPES[RECIPES[name].dtype]))


@pytest.mark.full(but=["axe/benchmark-llama3-groupwise", "qronos/llama3-w4a4-mxfp-spinquant"])
@pytest.mark.parametrize("name", CHECKED)
def test_our_table_has_the_form_that_a_published_recipe_leaves(quantize, tmp_path, name):
    settings = one_point_of(published(name)) | QUICK
    if settings.get("optimize_rotations"):
        settings |= {"max_steps": 1, "nsamples_rot_calibration": 2, "output_dir": f"{tmp_path}/log"}
    assert quantize(yaml.safe_dump(settings | {"learned_round_iters": 2})) == 0
    layers = Checkpoint(tmp_path / "out").layers
    quantizers, transforms = block_zero({name: layer.scheme for name, layer in layers.items()})
    recipe = RECIPES[name]
    forms = [block_zero(schemes_of(form, DTYPES[recipe.dtype])) for form in recipe.forms]
    assert quantizers in [form[0] for form in forms]
    assert transforms in [form[1] for form in forms]


def test_what_the_other_algorithms_leave_is_exported(quantize, tmp_path):
    more = (
        "act_equalization: layerwise\nsvd_quant: true\nbias_corr: true\nquantize_last_layer: true"
    )
    assert quantize(W8A8 + more) == 0
    head = Checkpoint(tmp_path / "out").layers["lm_head"]
    assert str(head.scheme).endswith("static uint8 per tensor, multiplier, rank 32 branch")
    assert (head.kind, head.bias) == ("head", "added")


def test_files_as_windows_saves_them_give_the_same_checkpoint(quantize, tmp_path):
    def windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    assert quantize(W8A8, output="clean") == quantize(windows(W8A8), windows(TEXT)) == 0
    for file in ("model.safetensors", "brevitas/extras.safetensors"):
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "clean" / file).read_bytes()


def test_text_that_calibration_must_repeat_gets_a_warning(quantize):
    with pytest.warns(UserWarning, match="has 20 tokens.* 2 windows .* take 32"):
        assert quantize(W8A8, b"w1 " * 20) == 0


@pytest.mark.parametrize(
    ("recipe", "text", "cause"),
    [
        ("weight_bit_width: [2, 4]", None, "weight_bit_width: a sweep over 2 values"),
        ("weight_bit_width: four", None, "weight_bit_width"),
        ("weight_quant_type: skewed", None, "not one of sym, asym"),
        ("gptq: 'false'", None, "gptq: 'false' is not true or false"),
        ("weigth_bit_width: 4", None, "--weigth_bit_width"),
        ("input_bit_width: 8", None, "without activation calibration"),
        ("weight_scale_precision: po2_scale\nweight_param_method: hqo", None, "no quantizer"),
        ("learned_round: identity", None, "needs the name of the decoder blocks"),
        ("quant_sdpa: eager", None, "no effect without input_bit_width"),
        (f"quant_sdpa: fx\nattn_scale_type: dynamic\n{W8A8}", None, "nobody can serve it"),
        ("weight_equalization: true", None, "traced model cannot be exported"),
        ("weight_bit_width:\nseqlen: 16", None, "weight_bit_width: it has no value"),
        ("weight_quant_granularity: per_group\nweight_group_size:", None, "size: it has no value"),
        ("max_steps:", None, "max_steps: it has no value"),
        ("gptq: true\nseqlen: 8\ngptq: false", None, "lines 1 and 3 both set gptq"),
        ("bias-corr: true\nbias_corr: false", None, "lines 1 and 2 both set bias_corr"),
        ("seq: 16", None, "--seq"),
        ("a: [", None, "not valid YAML"),
        ("", None, "holds no settings"),
        (W8A8, b"w1 w2", "has 2 tokens, but the recipe's seqlen needs more than 16, and 32 to"),
        (
            "awq_clip: true\nweight_quant_granularity: per_group\nseqlen: 16\nnsamples: 2",
            None,
            "fails in auto_clip_layer",
        ),
        (W8A8, TEXT.encode("utf-16"), "is not UTF-8 text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_recipe_or_text_is_refused(quantize, tmp_path, capsys, recipe, text, cause):
    assert quantize(recipe, text) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_recipe_keeps_layers_in_float_also_behind_a_transform(source, tmp_path):
    (tmp_path / "recipe.yml").write_text(W8A8 + "act_equalization: layerwise")
    (tmp_path / "text.txt").write_text(TEXT)
    options = f"--config={tmp_path}/recipe.yml", f"--calibration={tmp_path}/text.txt"
    kept = "--keep-float=*.1.mlp.*"
    assert main(["quantize", str(source), *options, kept, f"-o{tmp_path}/out"]) == 0
    layers = Checkpoint(tmp_path / "out").layers
    in_float = [name for name, layer in layers.items() if not layer.scheme.weight]
    expected = [f"model.layers.1.mlp.{name}_proj" for name in ("down", "gate", "up")]
    assert sorted(set(in_float) - {"lm_head"}) == expected


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("bias-corr: false", {"bias_corr": False}),
        ("bias-corr: true\n--weight-bit-width: 3", {"bias_corr": True, "weight_bit_width": 3}),
        ("export-target: vllm", {"export_target": None}),
        ("weight_group_size: 064\nnsamples: 08", {"weight_group_size": 64, "nsamples": 8}),
        ("input_bit_width:\nreplace_rmsnorm:", {"input_bit_width": None, "replace_rmsnorm": False}),
    ],
    ids=range(5),
)
def test_a_recipe_means_what_was_typed(tmp_path, typed, expected):
    (tmp_path / "recipe.yml").write_text(typed)
    recipe, for_trainer = read_recipe(tmp_path / "recipe.yml", "a-model")
    assert ({key: getattr(recipe, key) for key in expected}, for_trainer) == (expected, [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="Brevitas then works block by block")
def test_a_recipe_on_a_cpu_says_nothing_misleading(source, tmp_path, capsys, caplog, monkeypatch):
    tiny_model("llama", torch.bfloat16, 1).save_pretrained(tmp_path / "in")
    AutoTokenizer.from_pretrained(source, model_max_length=64).save_pretrained(tmp_path / "in")
    settings = QUICK | {"gpxq_block_name": "model.layers", "dtype": "bfloat16"}
    (tmp_path / "recipe.yml").write_text(yaml.safe_dump(settings))
    (tmp_path / "text.txt").write_text(TEXT)
    options = f"--config={tmp_path}/recipe.yml", f"--calibration={tmp_path}/text.txt"
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert main(["quantize", f"{tmp_path}/in", *options, f"-o{tmp_path}/out"]) == 0
    said = " ".join([*capsys.readouterr(), caplog.text, *(str(x.message) for x in warned)])
    assert "Brevitas needs CUDA to work block by block" in said
    for phrase in "no part of the model", "indexing errors", "rotary frequencies":
        assert phrase not in said
    assert AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 64


@pytest.mark.full(but=["gptq"])
@pytest.mark.parametrize("algorithm", ["gptq", "gpfq", "qronos", "magr"])
def test_an_expert_that_the_text_never_reaches_is_rounded(source, tmp_path, capsys, algorithm):
    """The text has one word, so each token goes to the same two of the three experts."""
    shape = {"num_local_experts": 3, "hidden_size": 48, "intermediate_size": 32}
    tiny_model("mixtral", torch.float32, 1, **shape).save_pretrained(tmp_path / "in")
    AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "in")
    (tmp_path / "text.txt").write_text("w77 " * 100)

    def quantized(name, **settings):
        (tmp_path / "recipe.yml").write_text(yaml.safe_dump(QUICK | settings))
        options = f"--config={tmp_path}/recipe.yml", f"--calibration={tmp_path}/text.txt"
        assert main(["quantize", f"{tmp_path}/in", *options, f"-o{tmp_path}/{name}"]) == 0
        return load_file(tmp_path / name / "model.safetensors")

    rounded, found = quantized("rounded"), quantized("out", **{algorithm: True})
    said = capsys.readouterr().err
    (expert,) = set(re.findall(r"\.experts\.\d\.", said[said.index("never reaches 3 layers") :]))
    assert f"rounded without {algorithm}" in said.lower()
    changed = {name for name in found if not torch.equal(found[name], rounded[name])}
    assert any(".experts." in name for name in changed)
    assert not any(expert in name for name in changed)
