"""Finds which quantization method a checkpoint has, as vLLM does. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..methods import METHODS
from ..refusals import REFUSALS
from .files import inside, read_json
from .schema import METHOD

# Earlier releases of ModelOpt wrote only this file.
MODELOPT_FILE = "hf_quant_config.json"
_KEYS = "quantization_config", "compression_config"


@dataclass(frozen=True)
class QuantizationEntry:
    method: str
    settings: Mapping[str, Any]


def quantization_entry(name: str, folder: Path) -> QuantizationEntry | None:
    """None for a float checkpoint. A method that has no reference is refused by its `name`."""
    config = read_json(inside(folder, "config.json"))
    parts = config, config.get("text_config")
    entries = (part.get(key) for part in parts if isinstance(part, Mapping) for key in _KEYS)
    if not (entry := next(filter(None, entries), None)):
        has_file = (folder / MODELOPT_FILE).exists()
        settings = has_file and read_json(inside(folder, MODELOPT_FILE))
        return QuantizationEntry("modelopt", settings) if settings else None
    method = entry.get("quant_method") if isinstance(entry, Mapping) else None
    if isinstance(entry, Mapping) and not method and "modelopt" in str(entry.get("producer")):
        method = "modelopt"
    if (known := str(method).lower().replace("compressed_", "compressed-")) not in (
        METHOD,
        *METHODS,
    ):
        unnamed = "a method that config.json does not name"
        raise REFUSALS["other-method"].error(
            name, method=method or unnamed, known=", ".join(METHODS)
        )
    return QuantizationEntry(known, entry)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in _KEYS
    }
