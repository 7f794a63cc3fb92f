"""Loads a model's tokenizer or processor, in the format that vLLM would choose."""

from collections.abc import Callable
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, ProcessorMixin
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME
from transformers.utils.import_utils import is_mistral_common_available

from ..errors import RefusedError
from .hub import model_file

TEKKEN = "tekken.json"
# The first of these classes that finds one of its files is used.
_LOADERS: dict[Any, tuple[str, ...]] = {
    AutoProcessor: (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME),
    AutoTokenizer: ("tokenizer_config.json", "tokenizer.json", TEKKEN),
}
_IN_TRANSFORMERS_FORMAT = "tokenizer.json", "chat_template.jinja", "chat_template.json"


def tokenizer_of(processor: Any) -> Any:
    """Mistral's tokenizer has a `tokenizer` of its own, so the attribute does not tell."""
    is_processor = isinstance(processor, ProcessorMixin)
    return getattr(processor, "tokenizer", processor) if is_processor else processor


def is_for_mistral_common(has: Callable[[str], object]) -> bool:
    """Whether a model with these files is meant to be read by Mistral's own library.

    vLLM uses that only beside weights in Mistral's format, which come with params.json. A
    tekken.json alone has no other reader that knows its chat format.
    """
    return bool(has(TEKKEN) and (has("params.json") or not any(map(has, _IN_TRANSFORMERS_FORMAT))))


def load_processor(
    model: str, trust_remote_code: bool = False, revision: str | None = None, **options: Any
) -> Any:
    """The tokenizer, with what prepares images if the model has that. None without either."""

    def has(file: str) -> object:
        return model_file(model, file, revision)

    for loader, files in _LOADERS.items():
        if any(map(has, files)):
            if has(TEKKEN):
                options.setdefault("mistral_format", is_for_mistral_common(has))
            if options.get("mistral_format") and not is_mistral_common_available():
                raise RefusedError(f"Only mistral-common can read {model}'s {TEKKEN}. Install it.")
            return loader.from_pretrained(
                model, trust_remote_code=trust_remote_code, revision=revision, **options
            )
    return None
