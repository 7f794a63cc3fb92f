"""The card says how a checkpoint was made, and keeps the source's licence and text."""

import pytest
from huggingface_hub import ModelCard

from brevitas_vllm.checkpoint.model_card import CARD, note_conversion, write_card
from brevitas_vllm.checkpoint.provenance import Provenance, Recipe

RECIPE = Recipe(preset="w4a16", bits=4.25, methods=["scale search"])
FROM_THE_HUB = Provenance(original="acme/float", commit="c" * 40, recipe=RECIPE)
FROM_A_FOLDER = Provenance(original="../../home/me/private", sha256="d" * 64, recipe=RECIPE)
TEXT = "# Théirs\n\n{{ 7 * 7 }} <b>bold</b> %s {0}\n\n---\nlicense: mit\n---\n"
SOURCE = f"""---
license: other
license_name: 1.10
extra_gated_prompt: |
  Agree to this,
  and to “that”.
language: [no, en]
base_model:
- acme/earlier
base_model_relation: finetune
library_name: transformers
model-index: not even a list
---
{TEXT}"""


def card_from(folder, source, provenance=FROM_THE_HUB):
    if source is not None:
        (folder / CARD).write_bytes(source)
    write_card(folder, provenance)
    return (folder / CARD).read_bytes().decode()


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")],
)
def test_the_licence_and_the_text_stay_as_they_were_written(tmp_path, encoding, newline):
    written = card_from(tmp_path, SOURCE.replace("\n", newline).encode(encoding))
    data = ModelCard(written).data
    assert (data.license, data.base_model) == ("other", "acme/float")
    assert (data["base_model_relation"], data.library_name) == ("quantized", "vllm")
    assert data["extra_gated_prompt"] == "Agree to this,\nand to “that”.\n"
    assert "license_name: 1.10\n" in written
    assert "language: [no, en]\n" in written
    assert "model-index" not in written
    assert written.endswith(f"\n\n{TEXT}")
    assert f"acme/float at commit {'c' * 40}" in written
    assert "the preset w4a16 at 4.25 bits, with scale search" in written


def test_a_folder_is_not_named_and_nor_is_its_own_base_model(tmp_path):
    written = card_from(tmp_path, SOURCE.encode(), FROM_A_FOLDER)
    assert ModelCard(written).data.license == "other"
    assert not any(word in written for word in ("base_model", "private", "acme"))


@pytest.mark.parametrize("source", [None, b"", b"Only text.", b"---\n# none\n---\nOnly text."])
def test_a_source_may_have_no_card_or_no_metadata(tmp_path, source):
    written = card_from(tmp_path, source)
    assert ModelCard(written).data.license is None
    assert written.endswith("Only text.\n") == bool(source)


@pytest.mark.parametrize(
    ("metadata", "licence"),
    [("license: mit\ntags: [a, ```", "mit"), ("license: a: b", None), ("- a list", None)],
)
def test_malformed_metadata_becomes_text(tmp_path, metadata, licence):
    with pytest.warns(UserWarning, match="Check its licence"):
        card = ModelCard(card_from(tmp_path, f"---\n{metadata}\n---\nTheirs.".encode()))
    assert card.data.license == licence
    fence = "````" if "`" in metadata else "```"
    assert card.text.endswith(f"{fence}text\n{metadata}\n{fence}\n\nTheirs.\n")


def test_a_converted_checkpoint_does_not_ask_for_the_plugin(tmp_path):
    note_conversion(tmp_path)
    assert not (tmp_path / CARD).exists()
    assert "install the vLLM plugin" in card_from(tmp_path, SOURCE.encode())
    note_conversion(tmp_path)
    converted = (tmp_path / CARD).read_text(encoding="utf-8")
    assert "install the vLLM plugin" not in converted
    assert "converted to compressed-tensors" in converted
    assert ModelCard(converted).data.license == "other"
