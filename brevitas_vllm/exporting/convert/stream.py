"""Reads brevitas_config.json a module at a time. It can be larger than the model."""

import codecs
import math
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import torch
from torch import Tensor

from ...errors import RefusedError
from .context import DAMAGED

_Events = Iterator[tuple[str, Any]]


def _tensor(events: _Events) -> Tensor:
    """Reads nested arrays into a tensor. The caller has consumed the opening bracket.

    As Python lists, the values would take 30 times the memory.
    """
    values, lengths = array("f"), [0]
    shape: dict[int, int] = {}
    for event, value in events:
        if event == "number":
            values.append(value)
            lengths[-1] += 1
        elif event == "start_array":
            lengths[-1] += 1
            lengths.append(0)
        elif event != "end_array":
            raise ValueError(f"an array holds {event if value is None else repr(value)}")
        elif shape.setdefault(len(lengths), lengths[-1]) != lengths.pop() or not lengths:
            break
    sizes = [shape[depth] for depth in sorted(shape)]
    if lengths or not values or len(values) != math.prod(sizes):
        raise ValueError("an array is empty, or has rows of different lengths")
    return torch.frombuffer(values, dtype=torch.float32).view(sizes)


def _keys(events: _Events) -> Iterator[str]:
    """The keys of an object, after its first brace. The caller reads each one's value."""
    seen = set()
    for event, key in events:
        if event == "end_map":
            return
        if key in seen:
            raise ValueError(f"{key} appears twice")
        seen.add(key)
        yield key


def _value(events: _Events, depth: int = 0) -> Any:
    event, value = next(events)
    if event == "start_map":
        if depth > 1:
            raise ValueError("its objects are nested too deeply")
        return {key: _value(events, depth + 1) for key in _keys(events)}
    return _tensor(events) if event == "start_array" else value


def read_modules(file: Path) -> Iterator[tuple[str, Any]]:
    """Each module's name and entry, in which arrays are float32 tensors."""
    with file.open("rb") as opened:
        opened.seek(3 if opened.read(3) == codecs.BOM_UTF8 else 0)
        events, where = ijson.basic_parse(opened, use_float=True), "its start"
        try:
            if next(events)[0] != "start_map":
                raise ValueError("it holds no JSON object")
            for where in _keys(events):
                yield where, _value(events)
            next(events, None)  # fails on anything after the object
        except (ijson.JSONError, ValueError) as error:
            cause = str(error).strip()
            if isinstance(error, ijson.JSONError):
                cause = "it is truncated, is not JSON in UTF-8, or has a number that is not finite"
            raise RefusedError(f"Cannot read {file} at {where}: {cause}. {DAMAGED}") from None
