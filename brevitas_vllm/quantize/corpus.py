"""The user's text, for calibration or perplexity: a text file, JSON Lines, or a data set."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..errors import RefusedError

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_OTHER_SUFFIXES = ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst"
_LIKE_JSON = re.compile(r'\s*(\{\s*"[^\n]*\}\s*(\n|$)|\[\s*\{\s*")')
_DATA_SET = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE = re.compile(r".*\.(txt|md|json|jsonl|ndjson|csv|gz|parquet)", re.IGNORECASE)
# Several times a token's usual length, so that samples are drawn from more text than they cover.
_CHARACTERS_PER_TOKEN = 32
_Records = Iterable[tuple[str, Any]]


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RefusedError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise RefusedError(f"{path} is not UTF-8 text, as it has zero bytes. Save it as UTF-8.")
    return text


def _json_records(path: Path, text: str) -> _Records:
    """Parses consecutive JSON values, one per line or not. An array gives a record per item."""
    decoder, start, line, end = json.JSONDecoder(), 0, 1, 0
    # Files that were joined keep their byte-order marks.
    while found := re.compile(r"[^\s\ufeff]").search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise RefusedError(
                f"{path}, line {line}, is not JSON ({error}). Mend or remove that record."
            ) from None
        is_many = isinstance(value, list) and not _is_chat(value)
        yield from ((f"{path}, line {line}", record) for record in (value if is_many else [value]))


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else ()
    return bool(turns) and all(
        isinstance(t, dict) and {"role", "content"} <= t.keys() for t in turns
    )


def _data_set_records(name: str, split: str) -> _Records:
    from datasets import load_dataset

    parts = _DATA_SET.fullmatch(name)
    if not Path(name).is_dir() and (not parts or _FILE.fullmatch(name)):
        raise RefusedError(f"There is no file {name}.")
    path, config, own_split = parts.groups() if parts else (name, None, None)
    try:
        splits = load_dataset(path, config or None, streaming=True)
        chosen = own_split or (split if len(splits) > 1 else next(iter(splits)))
        if chosen not in splits:
            raise ValueError(f"it has no split {chosen}, only {', '.join(splits)}")
        for number, record in enumerate(splits[chosen], 1):
            yield f"{name}, row {number}", record
    except Exception as error:  # the hub's, the network's, or that of any format's reader
        raise RefusedError(
            f"{name} is no file here, and cannot be loaded as a data set: "
            f"{str(error).strip().rstrip('.')}. Give a file, or NAME[:CONFIG[:SPLIT]]."
        ) from None


@dataclass(frozen=True)
class Corpus:
    name: str  # a file, or NAME[:CONFIG[:SPLIT]]
    field: str | None = None

    def _records(self, split: str) -> _Records:
        path = Path(self.name)
        if not path.exists() or path.is_dir():
            return _data_set_records(self.name, split)
        if path.suffix.lower() in _OTHER_SUFFIXES:
            raise RefusedError(
                f"{path} is neither text nor JSON Lines. Put it in a folder of its own and name "
                "that, to have it read as a data set."
            )
        text = read_text(path)
        if path.suffix.lower() in _JSON_SUFFIXES or _LIKE_JSON.match(text):
            return _json_records(path, text)
        return ((self.name, line) for line in text.split("\n"))

    def _text_of(self, where: str, record: Any, tokenizer: Any) -> str:
        if isinstance(record, Mapping):
            fields = [self.field] if self.field else ["text", "messages"]
            if (field := next((field for field in fields if field in record), None)) is None:
                raise RefusedError(
                    f"{where}, has no field {' or '.join(fields)}, only {', '.join(record)}. Name "
                    "the one that has the text with --text-field."
                )
            record = "" if record[field] is None else record[field]
        if _is_chat(record):
            try:
                record = tokenizer.apply_chat_template(record, tokenize=False)
            except (TemplateError, TypeError, ValueError) as error:
                raise RefusedError(
                    f"{where}, is a chat that the model's template cannot lay out ({error}). Give "
                    "it as text."
                ) from None
        if not isinstance(record, str):
            raise RefusedError(
                f"{where}, holds neither text nor messages with a role and content. Name another "
                "field with --text-field."
            )
        # JSON can encode a lone surrogate, which tokenizers reject.
        return record.encode(errors="replace").decode()

    def _lines(self, split: str, tokenizer: Any) -> Iterator[str]:
        for where, record in self._records(split):
            lines = re.split(r"\r\n?|\n", self._text_of(where, record, tokenizer))
            yield from filter(None, (line.lstrip("\ufeff").rstrip() for line in lines))

    def text(self, tokenizer: Any, tokens: int, split: str) -> str:
        """The corpus' non-blank lines, so that the same text gives the same result in any format.

        The text is cut off well after `tokens` tokens. `split` applies to a data set with several.
        """
        lines, room = [], max(tokens * _CHARACTERS_PER_TOKEN, 1 << 20)
        for line in self._lines(split, tokenizer):
            lines.append(line[:room])
            if (room := room - len(line) - 1) <= 0:
                break
        return "\n".join(lines)
