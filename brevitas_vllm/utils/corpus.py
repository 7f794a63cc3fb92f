"""The user's text, for calibration or perplexity: text, JSON Lines, a table, or a data set."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..errors import RefusedError
from .patching import replaced_attributes

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_COMPRESSED_SUFFIXES = ".gz", ".gzip", ".bz2", ".xz", ".zst"
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow"}
# The usual separator comes first. In many countries, spreadsheets save a CSV file with semicolons.
_SEPARATORS = {".csv": ",;\t", ".tsv": "\t,;"}
_QUOTING = "Quote each cell that has a separator, a line break or a quote, and double its quotes."
_LIKE_JSON = re.compile(r'\s*(\{\s*"[^\n]*\}\s*(\n|$)|\[\s*\{\s*")')
_DATA_SET = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE = re.compile(r".*\.(txt|md|json|jsonl|ndjson|[ct]sv|parquet|arrow|gz|bz2|xz|zst)", re.I)
# Several times a token's usual length, so that samples are drawn from more text than they cover.
_CHARACTERS_PER_TOKEN = 32
_Records = Iterable[tuple[str, Any]]


def _not_utf8(path: Path, cause: object) -> RefusedError:
    return RefusedError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.")


def _without_zero_bytes(path: Path, text: str) -> str:
    if "\0" in text:
        raise _not_utf8(path, "it has zero bytes")
    return text


def read_text(path: Path) -> str:
    try:
        return _without_zero_bytes(path, path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None


def _rows(path: Path, builder: str, **options: Any) -> Iterator[dict[str, Any]]:
    """Streams one file, compressed or not, through a builder of `datasets`."""
    import datasets

    with tempfile.TemporaryDirectory() as scratch:
        # `datasets` would take the file's own name for a glob pattern. Without a suffix, it also
        # tells the compression from the content.
        (link := Path(scratch, "data")).symlink_to(path.resolve())
        try:
            file = datasets.StreamingDownloadManager().extract(str(link))
            # `datasets` would otherwise report the use of its builder over the network.
            with replaced_attributes(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False):
                splits = datasets.load_dataset(builder, data_files=file, streaming=True, **options)
            yield from splits["train"]
        except UnicodeDecodeError as error:
            raise _not_utf8(path, error) from None
        except Exception as error:  # that of any format's reader, or of a decompressor
            cause = " ".join(str(error).split()).rstrip(".")
            raise RefusedError(
                f"{path} cannot be read as {builder}: {cause}. Save it again."
            ) from None


def _file_lines(path: Path) -> Iterator[str]:
    """Streams a text file, compressed or not. Each line keeps its end."""
    rows = _rows(path, "text", encoding="utf-8-sig", keep_linebreaks=True)
    # Files that were compressed or joined keep their byte-order marks.
    return (_without_zero_bytes(path, row["text"]).lstrip("\ufeff") for row in rows)


def _csv_rows(path: Path, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, with the place at which it begins."""
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole book.
    reader, line = csv.reader(_file_lines(path), **dialect), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise RefusedError(f"{path}, line {line}, is not CSV ({error}). {_QUOTING}") from None


def _named(field: str, names: Iterable[str]) -> list[str]:
    """The names that are `field`, or if there is none, those that differ from it only in case."""
    alike = [name for name in names if name.strip().casefold() == field.casefold()]
    return [name for name in alike if name.strip() == field] or alike


def _csv_records(path: Path, separators: str, field: str) -> _Records:
    """The cells of one column. The separator is the first with which the header has that column."""
    headers = []
    for separator in separators:
        _, names = next(_csv_rows(path, delimiter=separator), ("", []))
        headers.append(names)
        # A cell that begins with a space keeps its quotes.
        if _named(field, (name.strip(' "') for name in names)):
            break
    else:
        found = ", ".join(name.strip() for name in max(headers, key=len)) or "nothing"
        raise RefusedError(
            f"{path} has no column {field} in its first line, only {found[:300]}. Name the one "
            "that has the text with --text-field, or start the file with a line of names."
        )
    is_spaced = any(name.startswith(" ") for name in names)
    rows = _csv_rows(path, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    _, names = next(rows)
    if len(columns := _named(field, names)) != 1:
        raise RefusedError(f"{path} has several columns named {field}. Rename all but one.")
    for where, cells in rows:
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            counts = f"{len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {len(names)}"
            raise RefusedError(f"{where}, has {counts}. Give each row all its cells. {_QUOTING}")
        yield where, cells[names.index(columns[0])]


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
        is_compressed = path.suffix.lower() in _COMPRESSED_SUFFIXES
        suffix = Path(path.stem if is_compressed else path).suffix.lower()
        if suffix in _SEPARATORS:
            return _csv_records(path, _SEPARATORS[suffix], self.field or "text")
        if suffix in _BUILDERS:
            rows = enumerate(_rows(path, _BUILDERS[suffix]), 1)
            return ((f"{path}, row {number}", row) for number, row in rows)
        # The JSON builder of `datasets` would turn text such as 2024-01-31 into dates.
        text = "".join(_file_lines(path)) if is_compressed else read_text(path)
        if suffix in _JSON_SUFFIXES or _LIKE_JSON.match(text):
            return _json_records(path, text)
        return ((self.name, line) for line in text.split("\n"))

    def _text_of(self, where: str, record: Any, tokenizer: Any) -> tuple[str, bool]:
        """The record's text, and whether it is a conversation."""
        if isinstance(record, Mapping):
            fields = [self.field] if self.field else ["text", "messages"]
            if not (found := next(filter(None, (_named(name, record) for name in fields)), None)):
                raise RefusedError(
                    f"{where}, has no field {' or '.join(fields)}, only {', '.join(record)}. Name "
                    "the one that has the text with --text-field."
                )
            if len(found) > 1:
                raise RefusedError(
                    f"{where}, has the fields {' and '.join(found)}. Name one with --text-field."
                )
            record = "" if record[found[0]] is None else record[found[0]]
        if is_chat := _is_chat(record):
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
        return record.encode(errors="replace").decode(), is_chat

    def _pieces(
        self, tokenizer: Any, tokens: int, split: str, *, whole_chats: bool = False
    ) -> Iterator[tuple[str, bool]]:
        """Each line that is not blank, or whole conversation, and whether it is the latter."""
        room = max(tokens * _CHARACTERS_PER_TOKEN, 1 << 20)
        for where, record in self._records(split):
            text, is_chat = self._text_of(where, record, tokenizer)
            is_whole = is_chat and whole_chats
            lines = (line.lstrip("\ufeff").rstrip() for line in re.split(r"\r\n?|\n", text))
            for piece in filter(None, [text] if is_whole else lines):
                yield piece[:room], is_whole
                if (room := room - len(piece) - 1) <= 0:
                    return

    def text(self, tokenizer: Any, tokens: int, split: str) -> str:
        """The corpus' non-blank lines, so that the same text gives the same result in any format.

        The text is cut off well after `tokens` tokens. `split` applies to a data set with several.
        """
        return "\n".join(line for line, _ in self._pieces(tokenizer, tokens, split))

    def conversations_and_text(self, tokenizer: Any, tokens: int) -> tuple[list[str], str]:
        """For calibration: each conversation as its template lays it out, and all other text."""
        pieces = list(self._pieces(tokenizer, tokens, "train", whole_chats=True))
        lines = (piece for piece, is_chat in pieces if not is_chat)
        return [piece for piece, is_chat in pieces if is_chat], "\n".join(lines)


def start_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer begins a text with one. Some models need it."""
    first: list[int] = tokenizer("")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []
