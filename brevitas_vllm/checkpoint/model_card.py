"""A checkpoint's README.md: how it was made, and then the source's card with its licence."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import yaml
from huggingface_hub import ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from ..utils.corpus import read_text
from .provenance import Provenance

CARD = "README.md"
_WITH_PLUGIN = (
    "To serve it, install the vLLM plugin `brevitas-vllm`, and give this model to `vllm serve`."
)
_WITHOUT_PLUGIN = (
    "It was then converted to compressed-tensors, which `vllm serve` loads without a plugin."
)
# The source's values for these would be wrong here: its ancestry, its library and its scores.
_NOT_INHERITED = "base_model", "base_model_relation", "library_name", "model-index", "new_version"


def _inherited(metadata: str) -> str | None:
    """None if it is no YAML mapping.

    This works on YAML's nodes. `ModelCard` would convert the values, and so write the language
    `no` as `false`, and the licence `1.10` as `1.1`.
    """
    try:
        node = yaml.compose(metadata, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    if not isinstance(node, yaml.MappingNode):
        return None if node else ""
    node.value = [(key, value) for key, value in node.value if key.value not in _NOT_INHERITED]
    node.flow_style = False
    return yaml.serialize(node, allow_unicode=True, width=1 << 20) if node.value else ""


def _fenced(text: str) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}text\n{text}\n{fence}"


def _metadata_and_text(card: str) -> tuple[str, str]:
    if not (block := REGEX_YAML_BLOCK.search(card)):
        return "", card
    metadata, text = block[2], card[block.end() :]
    if (inherited := _inherited(metadata)) is not None:
        return inherited, text
    warnings.warn(
        f"The metadata in the model's {CARD} is not a valid YAML mapping. The new card has it as "
        "text, and as metadata only the lines of the licence that are valid. Check its licence.",
        stacklevel=2,
    )
    licence = re.findall(r"^license\w*: *\S.*", metadata, re.MULTILINE)
    return "".join(filter(None, map(_inherited, licence))), f"{_fenced(metadata)}\n\n{text}"


def _paragraphs(provenance: Provenance, source_text: str) -> Iterator[str]:
    name = provenance.hub_name
    source = f"[{name}](https://huggingface.co/{name})" if name else "A model"
    yield f"# {name.rpartition('/')[2]}, quantized" if name else "# A quantized model"
    yield f"{source} was quantized with Brevitas to make this one. The original's licence applies."
    yield _fenced("\n".join(provenance.lines()))
    yield _WITH_PLUGIN
    if source_text.strip():
        yield "The original's card follows. Any figures in it are those of the float model."
        yield "---"
        yield source_text.strip("\n")


def write_card(folder: Path, provenance: Provenance) -> None:
    """Replaces the copy of the source's card in `folder`, if there is one."""
    card = folder / CARD
    inherited, text = _metadata_and_text(read_text(card) if card.exists() else "")
    own = ModelCardData(library_name="vllm")
    # The Hub rejects a `base_model` that is not one of its models, and a path may be private.
    if provenance.hub_name:
        own["base_model"], own["base_model_relation"] = provenance.hub_name, "quantized"
    parts = f"---\n{inherited}{own.to_yaml()}\n---", *_paragraphs(provenance, text)
    card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def note_conversion(folder: Path) -> None:
    """A card that was copied to a compressed-tensors checkpoint must not ask for the plugin."""
    if (card := folder / CARD).exists():
        content = card.read_bytes().replace(_WITH_PLUGIN.encode(), _WITHOUT_PLUGIN.encode(), 1)
        card.write_bytes(content)
