"""What the workloads need a tokenizer for: the text of `--text`, and a server's bad words."""

import os
from pathlib import Path

from ..checkpoint.processors import load_processor, tokenizer_of
from ..errors import RefusedError
from ..lockstep.recordings.requests import text_tokens
from ..lockstep.workloads import TEXT
from ..lockstep.workloads.base import UserText
from ..lockstep.workloads.plans import TEXT_TOKENS
from ..utils.corpus import Corpus, start_tokens

_SEARCHED_TOKENS = 2000


def with_text(workloads: list[str], text: object) -> list[str]:
    """A text that the user gives is run, whichever workloads they chose."""
    return workloads if text is None or TEXT in workloads else [*workloads, TEXT]


def read_user_text(
    text: str | os.PathLike[str] | None, field: str | None, folder: Path, config: object
) -> UserText | None:
    if text is None:
        if field is not None:
            raise RefusedError("--text-field names a field of --text, which was not given.")
        return None
    if (tokenizer := tokenizer_of(load_processor(str(folder)))) is None:
        raise RefusedError(f"{folder} has no tokenizer, so it cannot run the text of {text}.")
    content = Corpus(os.fspath(text), field).text(tokenizer, TEXT_TOKENS, "test")
    tokens = tokenizer(content, add_special_tokens=False, verbose=False)["input_ids"]
    # The text may quote a token that stands for an image, which no plain request may have.
    known = set(text_tokens(config))
    if not (tokens := [token for token in tokens if token in known][:TEXT_TOKENS]):
        raise RefusedError(f"{text} has no text.")
    return UserText(tokens, start_tokens(tokenizer))


def spellings(folder: Path, config: object) -> dict[int, str]:
    """Some tokens that are each a word which the tokenizer turns into that token again."""
    if (tokenizer := tokenizer_of(load_processor(str(folder)))) is None:
        return {}
    texts = {token: tokenizer.decode([token]) for token in text_tokens(config)[:_SEARCHED_TOKENS]}
    words = ((token, text) for token, text in texts.items() if text.isalpha())
    return {t: text for t, text in words if tokenizer.encode(text, add_special_tokens=False) == [t]}
