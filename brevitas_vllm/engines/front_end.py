"""Loads the tokenizer and the processor as `vllm serve` does. The workloads need neither."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoint.edits import has_tokenizer
from ..errors import RefusedError
from ..lockstep.recordings.images import has_processor
from .arguments import user_arguments
from .job import Job

_TEXT = "The 12 Ünï cafés' menus,\n\tin 東京:  x=3.5 🙂"


@dataclass(frozen=True)
class FrontEnd:
    note: str | None = None  # what could not be checked
    edit: str | None = None  # how it differs from the checkpoint's own


@contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    """A damaged file can make a tokenizer's library raise anything."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise RefusedError(
            f"`vllm serve` could not start, since it cannot load the {what} of {source} ({cause})."
        ) from None


def _tokenizer(model_config: Any) -> Any:
    from vllm.tokenizers import cached_tokenizer_from_config

    with _loading("tokenizer", model_config.tokenizer):
        tokenizer = cached_tokenizer_from_config(model_config)
        # Without its vocabulary's file, transformers makes a tokenizer that drops all text.
        special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        if not tokenizer.get_vocab().keys() - special:
            raise ValueError("it has only special tokens, so its vocabulary is missing")
    return tokenizer


def _check_processor(model_config: Any, tokenizer: Any) -> None:
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if not model_config.is_multimodal_model or model_config.multimodal_config.language_model_only:
        return
    with _loading("processor", model_config.model):
        info = MULTIMODAL_REGISTRY.create_processor(model_config, tokenizer=tokenizer).info
        if not any(info.allowed_mm_limits.values()):
            return
        if not has_processor(Path(model_config.model)):
            raise FileNotFoundError(
                "the folder has no processor. Export the model with its processor as `tokenizer`, "
                "or give both commands language_model_only"
            )
        info.get_hf_processor()


def check_front_end(job: Job) -> FrontEnd:
    """Call this in the engine server."""
    from vllm import EngineArgs

    arguments = EngineArgs(**user_arguments(job))
    if arguments.skip_tokenizer_init:
        return FrontEnd()
    has_own = has_tokenizer(file.name for file in Path(job.folder).iterdir())
    if not (has_own or arguments.tokenizer):
        return FrontEnd(
            note="There is no tokenizer, so none was checked. `vllm serve` needs --tokenizer or "
            "--skip-tokenizer-init."
        )
    model_config, name = arguments.create_model_config(), arguments.tokenizer
    served = _tokenizer(model_config)
    _check_processor(model_config, served)
    if not name:
        return FrontEnd()
    if has_own:
        own = _tokenizer(replace(arguments, tokenizer=None).create_model_config())
        same = served.get_vocab() == own.get_vocab() and served.encode(_TEXT) == own.encode(_TEXT)
        return FrontEnd(edit=None if same else f"the tokenizer ({name} gives other token ids)")
    if served.vocab_size > model_config.get_vocab_size():
        raise RefusedError(
            f"The tokenizer {name} has {served.vocab_size:,} tokens, and the model only "
            f"{model_config.get_vocab_size():,}. Name the one that the model was trained with."
        )
    return FrontEnd(note=f"The checkpoint has no tokenizer to compare {name} with.")
