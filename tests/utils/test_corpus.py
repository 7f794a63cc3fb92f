"""Calibration text as people save it, and perplexity."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import re
import socket

import pyarrow as pa
import pytest
import torch
from pyarrow import feather, parquet
from transformers import AutoModelForCausalLM, AutoTokenizer

from brevitas_vllm import RefusedError
from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.cli import main
from brevitas_vllm.quantization.solving.solve import solve_preset
from brevitas_vllm.utils.corpus import Corpus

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


def test_a_folder_with_a_table(read, tmp_path):
    (tmp_path / "table").mkdir()
    (tmp_path / "table/a.csv").write_text("id,text\n1,w1\n2,w2\n", encoding="utf-8")
    assert read("table") == "w1\nw2"


CELLS = ["NA", "007", "", '"w1", w2; w3\tw4', "w5\r\n\r\n  é\u2028w6", "null", "2024-01-31", "True"]
PLAIN = 'NA\n007\n"w1", w2; w3\tw4\nw5\n  é\u2028w6\nnull\n2024-01-31\nTrue'


def as_csv(cells=CELLS, encoding="utf-8", names=("text", "id"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([names, *((c, 1)[: len(names)] for c in cells)])
    return file.getvalue().encode(encoding)


def as_table(write, **columns):
    file = io.BytesIO()
    write(pa.table(columns or {"id": range(len(CELLS)), "text": [c or None for c in CELLS]}), file)
    return file.getvalue()


FILES = {
    "a.csv": as_csv(lineterminator="\n"),
    "windows.CSV": as_csv(encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(delimiter=";"),
    "capitals.csv": as_csv(names=("TEXT", "ID")),
    "exact.csv": as_csv(names=("text", "Text")),
    "capitals.parquet": as_table(parquet.write_table, Text=CELLS),
    "one-column.csv": as_csv(names=["text"]),
    "a.tsv": as_csv(delimiter="\t"),
    "a [1]*::b.csv": as_csv(),
    "a.csv.GZ": gzip.compress(as_csv(encoding="utf-8-sig")),
    "a.tsv.xz": lzma.compress(as_csv(delimiter="\t")),
    "a.parquet": as_table(parquet.write_table),
    "a.parquet.gz": gzip.compress(as_table(parquet.write_table)),
    # pandas' manual gives this name to a file that is compressed only inside.
    "a.parquet.gzip": as_table(parquet.write_table),
    "a.arrow": as_table(feather.write_feather),
    "a.jsonl.gz": gzip.compress(
        "\r\n".join(json.dumps({"text": cell}) for cell in CELLS).encode("utf-8-sig")
    ),
    "a.txt.bz2": bz2.compress("\n".join(CELLS).encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_lone_file_gives_its_plain_text_without_the_network(read, tmp_path, monkeypatch, name):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: looked_up.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: looked_up.append(address))
    (tmp_path / name).write_bytes(FILES[name])
    assert read(name) == PLAIN
    assert looked_up == []


@pytest.mark.parametrize(
    "cells", [["007", "1.50"] * 5100, ["w1 " * 50_000 + "w2"]], ids=["numbers", "long"]
)
def test_cells_stay_as_they_are_in_a_large_table(read, tmp_path, cells):
    (tmp_path / "a.csv").write_bytes(as_csv(cells, names=("body", "id")))
    assert read("a.csv", field="body") == "\n".join(cells)


def test_spaces_after_separators_are_dropped_only_if_the_header_has_them(read):
    assert read("a.csv", 'id, text\n1, w1\n2, "w2, w3"\n') == "w1\nw2, w3"
    assert read("a.csv", "id,text\n1, w1\n") == " w1"


def test_a_table_may_have_chats(read, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[1].content }}")
    (tmp_path / "a.parquet").write_bytes(as_table(parquet.write_table, messages=[CHAT]))
    assert read("a.parquet") == "w2"


BAD_FILES = {
    "column.csv": (b"id;body\n1;w1\n", "has no column text in its first line, only id, body"),
    "twice.csv": (b"text,text\nw1,w2\n", "several columns named text"),
    "comma.csv": (b"text\nw1, w2\nw3, w4\n", "line 2, has 2 cells, and the header has 1.* Quote"),
    "quote.tsv": (b'id\ttext\n1\t"w1" w2\n', "line 2, .*expected after '\"'.*Quote each"),
    "open.csv": (b'text\nw1\n"w2\nw3\n', "line 3, .*unexpected end of data"),
    "latin.csv": (as_csv(["é"], "cp1252"), "is not UTF-8 text"),
    "empty.csv": (b"", "has no column text"),
    "short.csv": (
        b'id,text\n1,"a\nb"\n\nc only\n3,d\n',
        "line 5, has 1 cell, and the header has 2",
    ),
    "shifted.csv": (b"id,text,score\n1,a,5\nb,6\n", "line 3, has 2 cells"),
    "cases.csv": (b"Text,TEXT\nw1,w2\n", "several columns named text"),
    "cases.jsonl": (b'{"Text": "w1", "TEXT": "w2"}', "line 1, has the fields Text and TEXT"),
    "column.parquet": (as_table(parquet.write_table, id=[1], body=["w1"]), "only id, body"),
    "cut.parquet": (FILES["a.parquet"][:-9], "cannot be read as parquet"),
    "cut.jsonl.gz": (FILES["a.jsonl.gz"][:-9], "ended before the end-of-stream"),
    "wide.txt.gz": (gzip.compress("w1".encode("utf-16-le")), "is not UTF-8 text"),
    "line.jsonl.gz": (gzip.compress(b'"w1"\n\n{"text'), "line 3, is not JSON"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_table_is_refused_with_the_cause(read, tmp_path, name):
    content, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusedError, match=f"^{name}.*{cause}"):
        read(name)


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
    after, work = PretrainedModel(str(source)).model(), tmp_path / "work"
    work.mkdir()
    solve_preset(after, "w4a16", None, device=torch.device("cpu"), work=work)
    expected = [math.exp(model(tokens, labels=tokens).loss) for model in (before, after)]
    assert list(map(float, found.groups())) == pytest.approx(expected, abs=0.01)
    assert found[1] != found[2]
