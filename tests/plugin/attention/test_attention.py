"""Quantized attention from `quantize` to the engine. The suite has its lockstep for each row."""

import json
import random
import re
import shutil

import pytest
import torch
from transformers import AttentionMaskInterface

from brevitas_vllm import RefusedError, export, verify
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.cli import main
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.lockstep.recordings.requests import Request, Sampling
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.models.attention import EAGER
from brevitas_vllm.quantization.attention import with_functional_quantizers
from brevitas_vllm.quantization.options import QuantizeOptions
from brevitas_vllm.quantization.steps import QuantizeInputs, quantized
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.models import tiny_model
from tests.support.comparing import failures
from tests.support.damage import tensors_of
from tests.support.scripts import CACHE, with_attention

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY = "model.layers.0.self_attn.key"


def log_of(engines, folder, **arguments):
    engines.run(Job(str(folder), "auto", 1, just(Request([5, 6, 7])), CACHE | arguments))
    return engines.log


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file, words = tmp_path_factory.mktemp("text") / "text.txt", random.Random(0)
    file.write_text(" ".join(f"w{words.randrange(370)}" for _ in range(600)))
    return file


@pytest.fixture(scope="module")
def fp8_kv(source, text, tmp_path_factory):
    """The preset's checkpoint, in bfloat16."""
    narrow, folder = (
        shutil.copytree(source, tmp_path_factory.mktemp("x") / "x"),
        text.parent / "out",
    )
    tiny_model("llama", torch.bfloat16).save_pretrained(narrow)
    options = "--scheme", "fp8-kv", "--calibration", str(text), "--perplexity", str(text)
    assert main(["quantize", str(narrow), *options, "-o", str(folder)]) == 0
    return folder


def _cached_tokens(llm):
    config = llm.llm_engine.vllm_config.cache_config
    return config.num_gpu_blocks * config.block_size


def test_the_preset_holds_twice_the_tokens(engines, fp8_kv):
    def run(**arguments):
        job = Job(str(fp8_kv), "auto", 1, {}, CACHE | arguments, script=_cached_tokens)
        return engines.run(job).script_result, engines.log

    (many, narrow), (few, wide) = run(), run(kv_cache_dtype="bfloat16")
    assert "the KV cache holds Brevitas' FP8 codes" in narrow
    assert "stays 16 bits wide: --kv-cache-dtype is bfloat16" in wide
    assert "did not evaluate" not in narrow + wide
    # Each rounds down to whole blocks of 16 tokens.
    assert abs(many - 2 * few) <= 16 < few


@pytest.mark.full
def test_only_the_layer_that_the_user_exempts_keeps_its_wide_cache(engines, fp8_kv):
    setup = Setup(fp8_kv, engine_args=CACHE | {"kv_cache_dtype_skip_layers": ["0"]})
    report = run_lockstep(engines, rebuilt_reference(Checkpoint(fp8_kv)), setup).report()
    assert report, str(report)
    assert "held FP8 codes in 1 of the 2 layers" in str(report)
    assert "--kv-cache-dtype-skip-layers names it" in engines.log


def test_the_preset_needs_text(source, tmp_path, capsys):
    command = ["quantize", str(source), "--scheme", "fp8-kv", "-o", str(tmp_path / "out")]
    (tmp_path / "short.txt").write_text("w1 w2 w3")
    assert main(command) == main([*command, "--calibration", str(tmp_path / "short.txt")]) == 2
    assert re.search(r"(?s)Give some with --calibration.* has 3 tokens", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("back_end", "cause"),
    [
        ("RoundsProbabilities", "as when it rounds queries or probabilities"),
        ("RoundsQueries", "would round the queries"),
        ("IgnoresScales", "entries of its cache are not Brevitas' codes"),
    ],
)
@pytest.mark.full(but=["RoundsProbabilities-*"])
def test_a_back_end_that_fails_the_probe_keeps_its_wide_cache(engines, fp8_kv, back_end, cause):
    arguments = CACHE | {"worker_extension_cls": f"tests.support.attention_back_ends.{back_end}"}
    setup = Setup(fp8_kv, engine_args=arguments)
    report = run_lockstep(engines, rebuilt_reference(Checkpoint(fp8_kv)), setup).report()
    assert report, str(report)
    assert "held FP8 codes in 0 of the 2 layers" in str(report)
    assert re.search(f"stays 16 bits wide: .*{cause}", engines.log)


def test_a_cache_that_brevitas_did_not_evaluate_is_served_with_a_warning(engines, exported):
    log = log_of(engines, exported, kv_cache_dtype="fp8")
    assert "Brevitas did not evaluate this model with a KV cache in fp8" in log


@pytest.mark.full
def test_verify_takes_only_a_cache_that_brevitas_evaluated(exported, fp8_kv):
    for folder, cache in (exported, "fp8"), (exported, "float16"), (fp8_kv, "fp8_e5m2"):
        with pytest.raises(RefusedError, match=f"kv_cache_dtype='{cache}'.* other values"):
            verify(folder, engine_args={"kv_cache_dtype": cache})
    report = verify(fp8_kv, workloads=["short"], engine_args={"kv_cache_dtype": "fp8"})
    assert report, str(report)
    assert "held FP8 codes in 2 of the 2 layers" in str(report)


def test_inspect_says_how_wide_the_cache_is(fp8_kv, exported, tmp_path, capsys):
    export(with_attention("llama", "kv-int4", torch.bfloat16), tmp_path)
    assert main(["inspect", str(tmp_path)]) == main(["inspect", str(fp8_kv)]) == 0
    assert re.search(
        r"(?s)key static int4 per tensor.*stays 16 bits wide.*key static e4m3.*cache is FP8",
        capsys.readouterr().out,
    )
    configs = (json.loads((x / "config.json").read_bytes()) for x in (exported, fp8_kv))
    old, new = (config["quantization_config"] for config in configs)
    assert (old["format_version"], "attention" in old, new["format_version"]) == (1, False, 2)


@pytest.mark.parametrize("way", ["eager", "functional", "fx"])
@pytest.mark.full(but=["functional"])
def test_a_recipe_is_served_as_brevitas_runs_it(engines, source, text, tmp_path, way):
    recipe = (
        f"quant_sdpa: {way}\ninput_bit_width: 8\nact_calibration: true\nnsamples: 2\nseqlen: 16"
    )
    # Brevitas rotates queries and keys only together with these.
    rotations = "\nrotation: fused_no_fx\nrotation_sdpa_regions: true" * (way == "functional")
    (tmp_path / "recipe.yml").write_text(recipe + rotations + "\ndtype: float32")
    given = {"config": tmp_path / "recipe.yml", "calibration": str(text), "device": "cpu"}
    with quantized(QuantizeInputs(QuantizeOptions(str(source), tmp_path, **given))) as result:
        model = result.model
    export(model, tmp_path / "out")
    checkpoint = Checkpoint(tmp_path / "out")
    layers = list(checkpoint.attention.values())
    assert [len(layer.operands) for layer in layers] == [4, 4]
    first, second = (checkpoint.read_extras(layer.operands["key"]) for layer in layers)
    assert (first["input_scale"] == second["input_scale"]) == (way == "functional")
    assert ("transform_0" in first) == (way == "functional")
    assert failures(engines, model, checkpoint.folder) == []


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.full(but=["mistral"])
def test_the_engine_gives_the_logits_of_the_untouched_brevitas_model(
    engines, tmp_path, architecture
):
    """Lockstep calls Brevitas' attention by a way of its own. This goes by Brevitas' way.

    In float32 and with 4 bits, no code of so short a prompt is near enough to a tie to flip.
    """
    window = {"sliding_window": 4} if architecture == "mistral" else {}
    model, prompt = with_attention(architecture, "qkvs-int4", **window), list(range(5, 17))
    export(model, tmp_path)
    request = Request(prompt, max_tokens=1, sampling=Sampling(logprobs=20))
    (served,) = engines.run(Job(str(tmp_path), "float32", 1, just(request), CACHE)).runs.values()
    ((top,),) = (each.logprobs for each in served.requests.values())
    with torch.no_grad(), with_functional_quantizers(model):
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(list(top.values())), expected[list(top)])


def test_a_window_that_brevitas_never_saw_is_refused(monkeypatch, tmp_path):
    model = with_attention("mistral", "kv-int8", sliding_window=4)
    monkeypatch.delitem(AttentionMaskInterface._global_mapping, EAGER)
    with pytest.raises(RefusedError, match=r"without its sliding_window. Call `brevitas_vllm.prep"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(f"{KEY}.input_scale"), "key: input_scale is missing"),
        (lambda x: x[f"{KEY}.input_scale"].fill_(torch.inf), "input_scale has values that are not"),
        (lambda x: x[f"{KEY}.input_scale"].mul_(2), "no longer gives what Brevitas computed"),
        (lambda x: x.update({f"{KEY}.input_zero_point": torch.ones(())}), "no part of any scheme"),
    ],
)
def test_damaged_scales_are_refused(fp8_kv, tmp_path, change, message):
    folder = shutil.copytree(fp8_kv, tmp_path / "copy")
    with tensors_of(folder / EXTRAS) as tensors:
        change(tensors)
    with pytest.raises(RefusedError, match=message):
        rebuilt_reference(Checkpoint(folder))


@pytest.mark.full
def test_what_our_own_attention_lacks_is_refused(engines, tmp_path):
    export(with_attention("llama", "qkvs-int8"), tmp_path / "llama")
    with pytest.raises(RefusedError, match="own attention, which lacks a KV cache in fp8"):
        log_of(engines, tmp_path / "llama", kv_cache_dtype="fp8")
    export(with_attention("llama4", "qkvs-int8"), tmp_path / "llama4")
    with pytest.raises(RefusedError, match="lacks this model's kind of mask"):
        log_of(engines, tmp_path / "llama4")
