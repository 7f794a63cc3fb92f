"""Finds the checkpoints, their original and the text, and checks them before an engine starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from transformers import CONFIG_MAPPING, AutoConfig

from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.method_checkpoint import MethodCheckpoint
from ..checkpoint.opening import open_checkpoint
from ..checkpoint.pretrained import PretrainedModel
from ..checkpoint.processors import tokenizer_of
from ..checkpoint.provenance import BATCHES, RecordedPerplexity, read_provenance, resolved_name
from ..checkpoint.reader import Checkpoint
from ..errors import RefusedError
from ..quantization.windows import digest, positions_of, tokenized, window_size
from ..utils.corpus import Corpus

_Value = TypeVar("_Value")
_FEWEST_TOKENS = 4 * BATCHES
_SIZES = "vocab_size", "hidden_size", "num_hidden_layers"


@dataclass(frozen=True)
class EvaluationInputs:
    checkpoints: Mapping[str, Checkpoint | MethodCheckpoint]  # by the user's names for them
    original_name: str
    original: FloatCheckpoint
    text: str  # its name
    windows: list[list[int]]
    positions: int
    # For the checkpoints whose perplexity `quantize` measured on these very tokens.
    recorded: Mapping[str, RecordedPerplexity]


def _only_one(values: Sequence[_Value], what: str, option: str) -> _Value:
    if len(set(values)) != 1:
        problem = f"record more than one {what}" if values else f"do not record their {what}"
        raise RefusedError(f"The checkpoints {problem}. Name it with {option}.")
    return values[0]


def _still_there(name: str, what: str, option: str) -> str:
    if Path(name).is_absolute() and not Path(name).exists():
        raise RefusedError(f"The recorded {what} is no longer at {name}. Name it with {option}.")
    # A report is meant to be shared, so it names what is nearby as the user would.
    return os.path.relpath(name) if Path(name).is_relative_to(Path.cwd()) else name


def _open_quantized(name: str) -> Checkpoint | MethodCheckpoint:
    if isinstance(checkpoint := open_checkpoint(name), MethodCheckpoint):
        return checkpoint
    if not isinstance(checkpoint, Checkpoint):
        raise RefusedError(f"{name} is a float model. It goes with --original.")
    model_type = checkpoint.manifest.model_type or ""
    if (is_mllama := model_type.startswith("mllama")) or model_type not in (*CONFIG_MAPPING, ""):
        kind, lacking = ("mllama", "vLLM") if is_mllama else (model_type, "transformers")
        raise RefusedError(
            f"{name} cannot be evaluated, since {lacking} has no model for a float {kind}. "
            "`quantize --perplexity` gives Brevitas' own figure, and `verify` checks the engine."
        )
    return checkpoint


def _check_sizes(
    name: str, checkpoint: Checkpoint | MethodCheckpoint, original: FloatCheckpoint
) -> None:
    own, other = (x.config.get("text_config", x.config) for x in (checkpoint, original))
    for key in (key for key in _SIZES if key in own and key in other and own[key] != other[key]):
        raise RefusedError(
            f"{name} has {key} {own[key]}, but the original has {other[key]}. Evaluate it with the "
            "model that it was made from."
        )


def find_inputs(
    names: Sequence[str], original: str | None, text: str | None, field: str | None
) -> EvaluationInputs:
    """What the user does not give comes from the records of `quantize`."""
    checkpoints = {name: _open_quantized(name) for name in names}
    originals, commits, texts, recorded, revision = [], [], [], {}, None
    for name, checkpoint in checkpoints.items():
        if record := read_provenance(folder := checkpoint.folder):
            originals.append((resolved_name(record.original, folder), record.revision))
            commits += [record.commit] if record.commit else []
            if own := record.perplexity:
                texts.append((resolved_name(own.text, folder), own.field))
                recorded[name] = own
    if not original:
        original, revision = _only_one(originals, "float model", "--original")
        # A branch may have moved on since the checkpoints were made.
        revision = _only_one(commits, "float model", "--original") if commits else revision
        original = _still_there(original, "float model", "--original")
    if not text:
        text, recorded_field = _only_one(texts, "text", "--text")
        text, field = _still_there(text, "text", "--text"), field or recorded_field
    if type(floats := open_checkpoint(original, revision)) is not FloatCheckpoint:
        raise RefusedError(f"--original {original} is quantized. Name the float model.")
    for name, checkpoint in checkpoints.items():
        _check_sizes(name, checkpoint, floats)
    if (processor := PretrainedModel(str(floats.folder)).processor()) is None:
        raise RefusedError(f"{original} has no tokenizer for the text. Put its files there.")
    config = AutoConfig.from_pretrained(floats.folder)
    tokenizer = tokenizer_of(processor)
    windows = tokenized(Corpus(text, field), tokenizer, _FEWEST_TOKENS).windows(window_size(config))
    same = {name: each for name, each in recorded.items() if each.sha256 == digest(windows)}
    return EvaluationInputs(
        checkpoints, original, floats, text, windows, positions_of(config), same
    )
