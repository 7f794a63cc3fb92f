"""Proves that a checkpoint turns text, chats and images into the inputs that its source does."""

import fnmatch
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
)

from ..checkpoint.edits import has_tokenizer
from ..checkpoint.processors import TEKKEN, load_processor, tokenizer_of
from ..refusals import REFUSALS

_TEXTS = (
    "The quick brown fox isn't 'Lazy': 12345.67",
    "  def f(x):\n\n\treturn x  # a/b \r\n",
    "Größe, naïve, 你好, Привет 🙂",
)
_QUESTION = {"role": "user", "content": "What is 6 x 7?"}
_CHATS = {
    "a question": [_QUESTION],
    "a chat": [_QUESTION, {"role": "assistant", "content": "42."}, _QUESTION],
    "a system prompt": [{"role": "system", "content": "Be brief."}, _QUESTION],
}


def _is_mistrals(processor: Any) -> bool:
    # The class cannot be imported without mistral-common.
    return type(tokenizer_of(processor)).__name__ == "MistralCommonBackend"


def _chat(messages: list[dict[str, str]]) -> Callable[[Any], Any]:
    options = {"add_generation_prompt": True, "return_dict": False}
    return lambda x: tokenizer_of(x).apply_chat_template(messages, **options)


_PROBES: dict[str, Callable[[Any], Any]] = {
    "token ids for a text": lambda x: [tokenizer_of(x).encode(text) for text in _TEXTS],
    "special tokens": lambda x: (tokenizer_of(x).bos_token_id, tokenizer_of(x).eos_token_id),
    **{f"token ids for {name}": _chat(messages) for name, messages in _CHATS.items()},
    "settings for images": lambda x: x.image_processor.to_json_string(),
}
# Mistral's library has no template, and spells its tokens in another way.
_OF_TRANSFORMERS: dict[str, Callable[[Any], Any]] = {
    "tokens in its vocabulary": lambda x: tokenizer_of(x).get_vocab(),
    "chat templates": lambda x: x.chat_template,
}


def _answer(probe: Callable[[Any], Any], processor: Any) -> Any:
    """None if it has no answer. A template may raise anything, as for a role that it lacks."""
    try:
        return probe(processor)
    except Exception:
        return None


def _problem(folder: Path, source: Any) -> str | None:
    # Code is run only if the source's own is running already.
    parts = source, tokenizer_of(source), getattr(source, "image_processor", None)
    is_remote = any(type(x).__module__.startswith("transformers_modules") for x in parts)
    options = {"mistral_format": False} if (folder / TEKKEN).exists() else {}
    try:
        served = load_processor(str(folder), is_remote, None, **options)
    except Exception as error:  # tokenizers raises a bare Exception.
        return f"fails ({' '.join(str(error).split())[:200]})"
    if served is None:
        return "is missing"
    probes = _PROBES if _is_mistrals(source) else _PROBES | _OF_TRANSFORMERS
    expected = {name: x for name in probes if (x := _answer(probes[name], source)) is not None}
    if not expected:
        return "cannot be compared with this, which is no tokenizer of transformers"
    other = (name for name, answer in expected.items() if _answer(probes[name], served) != answer)
    return next((f"has other {name}" for name in other), None)


def _save(source: Any, folder: Path) -> None:
    source.save_pretrained(folder)
    if _is_mistrals(source) and (folder / TEKKEN).exists():
        # vLLM takes Mistral's library only for weights in Mistral's format. Without it, tekken.json
        # alone gives no chat template, and no tokens to begin and end a text.
        from mistral_common.integrations.chat_templates import chat_templates
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        template = chat_templates.convert_tokenizer_to_chat_template(folder / TEKKEN)
        converted: Any = convert_tekken_tokenizer(str(folder / TEKKEN), template)
        converted.add_bos_token = True
        converted.save_pretrained(folder)
        # A processor would read its template from this older file.
        (folder / "chat_template.json").unlink(missing_ok=True)


def ensure_same_tokens(folder: Path, source: Any) -> None:
    """Saves the tokenizer or processor `source`, unless the folder's files behave as it does.

    A copy of its files may not, because transformers also goes by a model's name and type.
    """
    if _problem(folder, source):
        _save(source, folder)
        if problem := _problem(folder, source):
            raise REFUSALS["other-tokens"].error(type(source).__name__, problem=problem)


def check_processor(name: str, config: Mapping[str, Any], *, has_processor: bool) -> None:
    """For a checkpoint that gets this config.json and a tokenizer."""
    takes_images = config.get("vision_config") and config["model_type"] in PROCESSOR_MAPPING_NAMES
    if takes_images and not has_processor:
        raise REFUSALS["no-processor"].error(name)


def tokenizer_caveats(files: Collection[str]) -> Iterator[str]:
    """For a checkpoint with these companions."""
    if not has_tokenizer(files):
        yield "There is no tokenizer; serve with --tokenizer MODEL or --skip-tokenizer-init."
    elif TEKKEN not in files and (own := fnmatch.filter(files, "tokenizer.model.v*")):
        # Unlike tekken.json, this has no equivalent in transformers' format.
        yield f"vLLM reads Mistral's {own[0]} only if you serve with --tokenizer-mode mistral."
