"""`verify --url` against a real `vllm serve`."""

import re
import shutil

import pytest
import torch

from brevitas_vllm import export
from brevitas_vllm.checkpoint.dtypes import dtype_name
from brevitas_vllm.cli import main
from brevitas_vllm.verification.server.verify import verify_url
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.case_models import build, build_weight_only
from brevitas_vllm_fixtures.model_types import LONG_CONFIGS
from brevitas_vllm_fixtures.models import DTYPES, tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.servers import serving_tiny

KEY = "a-key-of-this-test"


def served_model():
    return quantized_model("llama", torch.float32, [SCHEMES["w8a16"]] * 2)


@pytest.fixture(autouse=True)
def _with_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    export(served_model(), folder)
    return folder


@pytest.fixture(scope="module")
def url(served):
    flags = "--max-logprobs=5", "--enable-prompt-tokens-details"
    names = "--served-model-name", "first", "second"
    with serving_tiny(served, *flags, *names, VLLM_API_KEY=KEY) as url:
        yield url


def test_a_sound_server_is_consistent_and_not_said_to_pass_lockstep(served, url, capsys):
    assert main(["verify", str(served), "--url", url, "--model", "second"]) == 0
    out, err = capsys.readouterr()
    assert "model second; up to 256 tokens, 6 log-probabilities at each" in out
    assert "long: a request of 256 tokens" in out
    assert "of which 70 were sent at once" in out
    assert "with cache hits of up to 240 tokens" in out
    assert "sampled: 1,416 draws, all with a top-k of 3" in out
    assert "Limits reached: max_model_len 256 of 256" in out
    assert "decoded: answers of 248 tokens" in out
    assert "reused: 4 requests hung up on and 4 stopped" in out
    assert "under presence_penalty, frequency_penalty, logit_bias, min_tokens" in out
    assert "Determinism: a request's log-probabilities had other bits in a crowd" in out
    assert re.search("^CONSISTENT: all 57 comparisons .* not lockstep", out, re.MULTILINE)
    assert "PASSED" not in out
    assert KEY not in out + err


def test_a_server_with_another_checkpoint_fails(source, url, capsys):
    """The other one is the float model that the served one was quantized from."""
    options = "--model=first", "--workload=long", "--dtype=float32"
    assert main(["verify", str(source), "--url", url, *options]) == 1
    out = capsys.readouterr().out
    assert "FAILED: 3 of 5 comparisons" in out
    assert "Sensitivity" not in out


@pytest.mark.full
def test_a_server_with_a_tokenizer_gets_text_and_bad_words_and_may_be_invariant(
    source, tmp_path, monkeypatch
):
    folder = shutil.copytree(source, tmp_path / "model")
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"w7"', '"seven"').replace('"w8"', '"eight"')
    )
    (tmp_path / "text.txt").write_text("w5 seven eight w9")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with serving_tiny(folder, "--no-skip-tokenizer-init", VLLM_BATCH_INVARIANT="1") as url:
        text = str(tmp_path / "text.txt")
        verdict = verify_url(folder, url, workloads=["penalized", "invariant"], text=text)
    assert verdict.passed, str(verdict)
    assert verdict.compared == ["penalized", "invariant", "text"]
    assert "bad_words" in verdict.coverage["penalized"].summary
    assert verdict.setting["Determinism"].endswith("the same bits each time")


def test_under_batch_invariance_a_server_that_lacks_it_fails(served, url, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    verdict = verify_url(served, url, model="first", workloads=["invariant"])
    assert verdict.failures[0].startswith("invariant, other bits")


def test_the_stated_sensitivity_is_that_to_a_real_fault(served, url, tmp_path):
    def verdict(folder):
        return verify_url(folder, url, model="first", workloads=["long"])

    def with_fault(size):
        """The weights are put on their codes first, so that no code flips as both are scaled."""
        model = served_model()
        layer = model.get_submodule(stated.layer)
        layer.weight.data = layer.quant_weight().value.detach()
        for each in layer.weight, layer.weight_quant.tensor_quant.scaling_impl.value:
            each.data[: len(each) // 2] *= 1 + size
        export(model, tmp_path / str(size))
        return tmp_path / str(size)

    stated = verdict(served).sensitivity
    assert stated.in_every_layer <= stated.in_one_layer < 0.001
    # The stated size is a power of two, so the true limit is within a factor of 2 below it.
    assert verdict(with_fault(2 * stated.in_one_layer)).failures
    assert verdict(with_fault(stated.in_one_layer / 4)).passed


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("", "401: it needs an API key. Put it in VLLM_API_KEY"),
        ("another", "401: it refuses the key in VLLM_API_KEY"),
        (KEY, "several models. Choose with --model from first, second"),
    ],
)
def test_what_the_server_needs_is_named(served, url, key, cause, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert main(["verify", str(served), "--url", url]) == 2
    assert cause in capsys.readouterr().err


# The builder, the table, the model type and the dtype.
SOUND = {
    "weights-fp32": (build_weight_only, "types", "llama", "fp32"),
    "weights-bf16": (build_weight_only, "types", "llama", "bf16"),
    "activations-bf16": (build, "types", "llama", "bf16"),
    "experts-bf16": (build_weight_only, "types", "nemotron_h", "bf16"),
    "experts-fp32": (build, "types", "mixtral", "fp32"),
}


@pytest.fixture(scope="module", params=SOUND)
def sound(request, tmp_path_factory):
    builder, table, architecture, dtype = SOUND[request.param]
    folder = tmp_path_factory.mktemp("sound")
    export(builder(table, architecture, dtype, **LONG_CONFIGS.get(architecture, {})).model, folder)
    with serving_tiny(folder, f"--dtype={dtype_name(DTYPES[dtype])}") as url:
        yield folder, url


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm(sound, seed):
    verdict = verify_url(*sound, seed=seed)
    print(*verdict.lines(), sep="\n")
    assert verdict.passed


@pytest.mark.full
def test_quantized_attention(tmp_path):
    export(build("attention", "llama", "fp32").model, tmp_path)
    with serving_tiny(tmp_path, "--dtype=float32") as url:
        verdict = verify_url(tmp_path, url, workloads=["long", "crowded"])
    print(*verdict.lines(), sep="\n")
    assert not verdict.failures
    assert "its spread is wide" in verdict.notes[0]


@pytest.mark.full
def test_a_spread_that_hides_every_fault_is_inconclusive(tmp_path):
    export(quantized_model("llama", torch.bfloat16, [SCHEMES["w4a4-token-asym"]] * 4), tmp_path)
    with serving_tiny(tmp_path) as url:
        verdict = verify_url(tmp_path, url, workloads=["long"])
    assert not verdict.failures
    assert not verdict.passed
    assert verdict.lines()[-1].startswith("INCONCLUSIVE: the reference's own spread hides")


@pytest.mark.full
def test_a_float_model_on_a_server_with_tight_limits(tmp_path):
    tiny_model("qwen2", torch.float32).save_pretrained(tmp_path)
    limits = "--max-logprobs=0", "--max-num-queued-reqs=2", "--no-enable-prefix-caching"
    flags = "--dtype=bfloat16", "--enable-prompt-tokens-details"
    with serving_tiny(tmp_path, *limits, *flags) as url:
        verdict = verify_url(tmp_path, url)
        in_float32 = verify_url(tmp_path, url, dtype="float32", workloads=["long"])
    print(*verdict.lines(), sep="\n")
    assert verdict.passed
    assert "turned batches away" in verdict.coverage["crowded"].summary
    assert "no hit in its prefix cache" in verdict.coverage["prefix"].summary
    assert "needs a --max-logprobs of 4" in verdict.coverage["sampled"].summary
    assert in_float32.failures
    assert "Give both commands the same --dtype" in in_float32.notes[-1]
