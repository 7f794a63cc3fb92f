"""`verify --text`."""

import json

import pytest

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.verification.user_text import read_user_text

WORDS = [f"w{number % 15 + 5}" for number in range(600)]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "notes.txt").write_text(" ".join(WORDS), encoding="utf-8")
    return tmp_path / "notes.txt"


@pytest.mark.usefixtures("verify_on_shared_engines")
def test_the_text_is_run_whichever_workloads_are_chosen(source, text, capsys):
    assert main(["verify", str(source), "--workload=short", f"--text={text}"]) == 0
    out = capsys.readouterr().out
    assert "text: 600 tokens of your text, in 3 prompts" in out
    assert "Workloads: short, text." in out


@pytest.mark.usefixtures("verify_on_shared_engines")
def test_a_fault_that_only_the_text_shows_is_found_and_replayed(source, text, tmp_path, capsys):
    """Random tokens almost never repeat, and this fault needs a word twice in a row."""
    text.write_text("w7 w8 w9 w9 w10", encoding="utf-8")
    fault = {"worker_extension_cls": "tests.support.faults.RepeatedTokenIsDropped"}
    report = verify(
        source, workloads=["short"], text=text, engine_args=fault, report=tmp_path / "r"
    )
    assert {each.workload for each in report.failed} == {"text"}
    (file,) = (tmp_path / "r/failures").iterdir()
    assert main(["replay", str(file), f"--checkpoint={source}"]) == 2
    assert "Give --text" in capsys.readouterr().err


def test_a_saved_table_gives_the_same_tokens_as_plain_text(source, text, tmp_path):
    table = tmp_path / "notes.jsonl"
    table.write_bytes(b"\xef\xbb\xbf" + json.dumps({"body": " ".join(WORDS)}).encode() + b"\r\n")
    config = open_checkpoint(source).load_model(None).config
    plain = read_user_text(text, None, source, config)
    assert plain == read_user_text(table, "body", source, config)
    assert list(plain.tokens[:3]) == [5, 6, 7]


@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b" \n", {}, "has no text"),
        ("w5".encode("utf-16"), {}, "is not UTF-8"),
        (b"w5", {"text": "none.txt"}, "There is no file none.txt"),
        (b"w5", {"text": None, "text_field": "body"}, "--text, which was not given"),
        (b"w5", {"positions": 0}, "--positions is 0"),
    ],
)
def test_bad_input_is_refused_with_its_cause(source, text, content, options, cause):
    text.write_bytes(content)
    with pytest.raises(RefusedError, match=cause):
        verify(source, **{"text": text} | options)


@pytest.mark.usefixtures("verify_on_shared_engines")
def test_a_checkpoint_without_a_tokenizer_is_refused(exported, text):
    with pytest.raises(RefusedError, match="has no tokenizer"):
        verify(exported, text=text)
