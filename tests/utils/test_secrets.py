"""No token or key is printed or saved, however it was given."""

import json
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ValidationError

from brevitas_vllm.cli import main
from brevitas_vllm.engines.failures import EngineFailure
from brevitas_vllm.utils import secrets
from brevitas_vllm.utils.secrets import hidden, remember, remember_command, remember_file
from brevitas_vllm_conformance.options import OPTIONS, to_repeat

SECRET = "9s3cr3t+Va1ue"


@pytest.fixture(autouse=True)
def _knowing_none(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


@pytest.mark.parametrize(
    "given",
    [
        {"hf_token": SECRET},
        {"api-key": ["other", SECRET]},
        {"model_loader_extra_config": {"s3": {"AWS_SECRET_ACCESS_KEY": SECRET}}},
        {"kv_transfer_config": json.dumps({"headers": {"Authorization": f"Bearer {SECRET}"}})},
        {"otlp_traces_endpoint": f"https://me:{SECRET}@host/v1"},
        {"tokenizer": f"https://host/file?a=1&access_token={SECRET}"},
        ["ssh", "host", f"HF_TOKEN={SECRET} python"],
    ],
)
def test_a_value_is_hidden_where_it_comes_without_its_name(given):
    remember(given)
    assert hidden(f"401 for {SECRET}.") == "401 for [hidden]."


@pytest.mark.parametrize("name", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY"])
def test_the_environment_has_secrets_too(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    error = EngineFailure(f"bad {SECRET}", needs_log=True).error(f"GET /?q={SECRET}")
    assert str(error).count("[hidden]") == 2


@pytest.mark.parametrize("text", ["api-key: [a, {}]", "hf-token: '{}'\n: [", "hf_token: >\n  {}"])
def test_a_config_file_has_secrets_even_if_it_does_not_parse(tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text.format(SECRET))
    remember_file(tmp_path / "serve.yaml")
    assert hidden(SECRET) == "[hidden]"


def test_what_is_no_secret_stays(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")
    remember({"hf_token": True, "eos_token": "stop", "classifier_from_token": ["right"]})
    remember_command(["--api-key", "test", "--max-tokens", "4096"])
    text = "true True stop right 4096 tests in attn.key: http://host/a@b"
    assert hidden(text) == text


def test_the_ends_of_a_secret_that_pydantic_shortens_are_hidden():
    class Config(BaseModel):
        size: int

    with pytest.raises(ValidationError, match="Va1ue") as raised:
        Config(size={"hf_token": SECRET * 5})
    assert "Va1ue" not in hidden(str(raised.value))


@pytest.mark.parametrize("command", ["verify DIR", "evaluate DIR", "replay FILE", "conformance"])
@pytest.mark.parametrize(
    "words",
    [
        [f"--engine-arg=hf_token={SECRET}"],
        ["--engine-arg", f'extra={{"api_key": "{SECRET}"'],
        [f"--engine-arg=hf_token:{SECRET}"],
    ],
)
def test_a_bad_option_is_not_quoted_with_its_secret(command, words, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), *words])
    printed = capsys.readouterr().err
    assert "write NAME=JSON" in printed
    assert SECRET not in printed


@pytest.mark.parametrize("words", [["--api-key", SECRET], [f"--hf-token={SECRET}"]])
def test_an_unknown_option_is_not_quoted_with_its_secret(words, capsys):
    with pytest.raises(SystemExit):
        main(["verify", "DIR", *words])
    assert "[hidden]" in capsys.readouterr().err


def test_the_command_that_repeats_a_test_has_none():
    option = SimpleNamespace(
        **{k[2:].replace("-", "_"): v.get("default") for k, v in OPTIONS.items()}
    )
    option.full = option.controls = False
    option.node = [["ssh", f"ssh://me:{SECRET}@host", "python"]]
    option.engine_arg = [("block_size", 32), ("hf_token", "a"), ("extra", {"api_key": SECRET})]
    assert to_repeat(option) == [
        "--engine-arg=block_size=32",
        '--engine-arg=hf_token="[hidden]"',
        '--engine-arg=extra={"api_key": "[hidden]"}',
        "--node=ssh ssh://[hidden]@host python",
    ]


@pytest.mark.parametrize("value", ["[hidden]", '"[hidden]"'])
def test_the_mask_in_a_repeated_command_is_no_secret(value):
    remember_command([f"--engine-arg=hf_token={value}"])
    assert hidden("a [hidden] b") == "a [hidden] b"
