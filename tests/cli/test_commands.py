"""The path a newcomer takes: quantize, verify, and `vllm serve` with default options."""

import json
import urllib.request

import pytest
import torch

from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.reference_run import run_reference
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm_fixtures.models import tiny_model
from tests.support.servers import free_port, serving

PROMPT = [7, 90, 31, 200, 5]


def quantize(source, scheme, folder):
    return main(["quantize", str(source), "--scheme", scheme, "-o", str(folder)])


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("w4a16", "weights uint4 per 128, inputs float"),
        ("w8a16", "weights int8 per channel, inputs float"),
        ("w8a8", "weights int8 per channel, inputs dynamic int8 per token"),
        ("fp8", "weights e4m3 per channel, inputs dynamic e4m3 per token"),
        ("mxfp4", "weights e2m1 per 32, inputs dynamic e2m1 per 32, rotation by 32"),
        ("mxfp8", "weights e4m3 per 32, inputs dynamic e4m3 per 32"),
    ],
)
def test_presets(source, tmp_path, preset, scheme):
    assert quantize(source, preset, tmp_path) == 0
    assert (
        list(map(str, (layer.scheme for layer in Checkpoint(tmp_path).layers.values())))
        == [scheme] * 14
    )
    assert (tmp_path / "tokenizer.json").exists()


def test_quantize_says_once_what_stays_in_float(source, tmp_path, capsys):
    plain = tiny_model("llama", torch.float32)
    total = plain.num_parameters()
    quantized = sum(p.numel() for name, p in plain.named_parameters() if "_proj.weight" in name)
    assert quantize(source, "w8a16", tmp_path) == 0
    out, err = capsys.readouterr()
    assert f"MB).\n{quantized / total:.1%} of the {total:,} parameters are quantized." in out
    assert "model.embed_tokens.weight" in out
    assert (out + err).count("are quantized") == 1


@pytest.mark.full
def test_verify_needs_no_tokenizer_and_names_its_reference(tmp_path, capsys):
    tiny_model("qwen2", torch.bfloat16).save_pretrained(tmp_path / "float")
    assert quantize(tmp_path / "float", "mxfp4", tmp_path / "out") == 0
    assert main(["verify", str(tmp_path / "out"), "--tp", "2", "--workload=short"]) == 0
    printed = capsys.readouterr().out
    assert "Reference: rebuilt from the checkpoint" in printed
    assert "PASSED" in printed


def test_bad_input_exits_with_2(source, exported, tmp_path, capsys):
    for arguments, cause in [
        (["inspect", str(source)], "is not a brevitas-vllm checkpoint"),
        (["verify", str(source), "--tp", "5"], "divisible"),
        (["verify", str(tmp_path / "none")], "config.json"),
        (["verify", str(exported), "--tp", "0"], "TP size is 0"),
        (["verify", str(exported), "--tp", "5"], "divisible"),
        (["quantize", str(tmp_path), "--scheme", "fp8", "-o", str(tmp_path / "o")], "Cannot load"),
        (["quantize", str(exported), "--scheme", "fp8", "-o", str(tmp_path / "o")], "quantized al"),
        (["quantize", str(source), "--scheme", "fp8", "-o", str(source)], "not an empty folder"),
    ]:
        assert main(arguments) == 2
        assert cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def served(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    assert quantize(source, "w8a16", folder) == 0
    return folder


@pytest.fixture(scope="module")
def complete(served):
    port = free_port()
    command = ["vllm", "serve", served, "--host", "127.0.0.1", "--port", str(port)]

    def complete(**options):
        body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body | options).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)["choices"][0]

    with serving(command, port, BREVITAS_VLLM_PLATFORM="reference"):
        yield complete


@pytest.mark.full
def test_the_server_gives_the_tokens_of_the_checkpoint(complete, served):
    tokens = complete()["token_ids"]
    # Served in vLLM's default dtype, so only the first token's lead is safe from rounding.
    run = run_reference(rebuilt_reference(Checkpoint(served)), Request(PROMPT), torch.device("cpu"))
    assert tokens[0] == run.calls("logits")[0][0].output.argmax()
    assert len(tokens) == 6


@pytest.mark.full
def test_sampling_honours_the_seed(complete):
    answers = [complete(temperature=2, seed=seed)["token_ids"] for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.full
def test_limits_on_tokens(complete):
    assert complete(logit_bias={"9": 100})["token_ids"] == [9] * 6
    assert set(complete(allowed_token_ids=[4, 8], temperature=1, top_p=0.9)["token_ids"]) <= {4, 8}
    assert complete(logit_bias={"2": 100}, min_tokens=3)["token_ids"].index(2) == 3
    assert len(set(complete(frequency_penalty=2, repetition_penalty=2)["token_ids"])) == 6


@pytest.mark.full
def test_prompt_logprobs_are_those_of_the_next_tokens(complete):
    entries = complete(prompt_logprobs=0)["prompt_logprobs"]
    assert [list(entry) for entry in entries[1:]] == [[str(token)] for token in PROMPT[1:]]
