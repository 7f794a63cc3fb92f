"""Calibration text as people save it, and perplexity."""

import json
import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from brevitas_vllm import RefusedError
from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.cli import main
from brevitas_vllm.quantize.apply import apply_preset
from brevitas_vllm.quantize.corpus import Corpus

LINES = ["w1 w2", "  w3 é\u2028w4", "w5"]
TEXT = "\n".join(LINES)
RECORDS = [{"id": number, "text": line} for number, line in enumerate(LINES)]
JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
CHAT = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]


@pytest.fixture(scope="module")
def tokenizer(source):
    return AutoTokenizer.from_pretrained(source)


@pytest.fixture
def read(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)

    def read(name, content=None, field=None, **saved):
        if content is not None:
            (tmp_path / name).write_text(content, **{"encoding": "utf-8"} | saved)
        return Corpus(name, field).text(tokenizer, 100, "train")

    return read


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=str)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT),
        ("a.txt", "\n" + TEXT.replace("\n", " \n\n\t\n") + "\n\n"),
        ("a.jsonl", JSONL),
        ("a.JSONL", "\n" + JSONL.replace("\n", "\n \n\ufeff") + '\n{"text": null}\n\n'),
        ("a.txt", JSONL),
        ("a.jsonl", "\n".join(map(json.dumps, LINES))),
        ("a.json", json.dumps(LINES)),
        ("a", json.dumps(RECORDS, indent=2)),
        ("a.jsonl", json.dumps({"text": TEXT.replace("\n", "\r\n")})),
    ],
    ids=range(9),
)
def test_every_form_gives_the_same_text(read, name, content, saved):
    assert read(name, content, **saved) == TEXT


def test_another_field(read):
    assert read("a.jsonl", JSONL.replace('"text"', '"body"'), "body") == TEXT


def test_a_chat_goes_through_the_models_template(read, tokenizer, monkeypatch):
    content = json.dumps({"messages": CHAT}) + "\n" + json.dumps(CHAT)
    with pytest.raises(RefusedError, match="line 1, is a chat that the model's template cannot"):
        read("a.jsonl", content)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    assert read("a.jsonl") == "<user>w1<assistant>w2\n<user>w1<assistant>w2"


@pytest.mark.parametrize(
    ("content", "saved", "cause"),
    [
        (JSONL + '\n\n{"text": "w', {}, "a.jsonl, line 5, is not JSON"),
        (JSONL + '\n{"body": "w"}', {}, "line 4, has no field text or messages, only body"),
        ('{"text": 7}', {}, "line 1, holds neither text nor messages"),
        (JSONL, {"encoding": "utf-16"}, "is not UTF-8 text"),
        ('{"text": "w"}', {"encoding": "utf-16-le"}, "is not UTF-8 text"),
        (None, {}, "There is no file a.jsonl"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_at_its_line(read, content, saved, cause):
    with pytest.raises(RefusedError, match=cause):
        read("a.jsonl", content, **saved)


def test_a_table_is_read_only_as_a_data_set(read, tmp_path):
    (tmp_path / "table").mkdir()
    with pytest.raises(RefusedError, match="Put it in a folder of its own"):
        read("table/a.csv", "id,text\n1,w1\n2,w2\n")
    assert read("table") == "w1\nw2"


CARD = """---
configs:
- {config_name: small, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: large, data_files: b.jsonl}
---
"""


def test_a_data_set_by_name(read, tmp_path):
    """`datasets` looks for a folder of that name before it asks the hub."""
    (folder := tmp_path / "acme/words").mkdir(parents=True)
    for name, content in {"README.md": CARD, "a.jsonl": JSONL, "b.jsonl": '{"text": "w9"}'}.items():
        (folder / name).write_text(content.replace('w9"}', 'w9", "id": 0}'), encoding="utf-8")
    assert read("acme/words:small") == TEXT
    assert read("acme/words:small:test") == read("acme/words:large") == "w9"
    with pytest.raises(RefusedError, match="no split dev, only train, test"):
        read("acme/words:small:dev")
    with pytest.raises(RefusedError, match=r"(?s)small.*NAME\[:CONFIG"):
        read("acme/words")


@torch.no_grad()
def test_perplexity_is_that_of_transformers_own_loss(source, tmp_path, capsys):
    # The tokenizer would find its last token, w2, at the start of some others.
    tokens = torch.randint(30, 200, (2, 256), generator=torch.Generator().manual_seed(0))
    (tmp_path / "a.txt").write_text(" ".join(f"w{token}" for token in tokens.flatten().tolist()))
    options = ["--scheme=w4a16", f"--perplexity={tmp_path}/a.txt", "-o", str(tmp_path / "out")]
    assert main(["quantize", str(source), *options]) == 0
    found = re.search(r"512 tokens.* 256: (\S+) before, (\S+) after", capsys.readouterr().out)
    before = AutoModelForCausalLM.from_pretrained(source)
    after = apply_preset(PretrainedModel(str(source)).model(), "w4a16")
    expected = [math.exp(model(tokens, labels=tokens).loss) for model in (before, after)]
    assert list(map(float, found.groups())) == pytest.approx(expected, abs=0.01)
    assert found[1] != found[2]
