"""Cuts the user's text into windows of tokens, in the same way for `quantize` and `evaluate`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..checkpoint.provenance import BATCHES, Losses
from ..errors import RefusedError
from ..utils.corpus import Corpus, start_tokens

_WINDOW, _MOST_TOKENS = 2048, 1 << 16


def positions_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", _WINDOW)


def window_size(config: Any) -> int:
    return min(positions_of(config), _WINDOW)


@dataclass(frozen=True)
class TokenizedText:
    tokens: list[int]
    start: list[int]  # of each window

    def windows(self, size: int) -> list[list[int]]:
        """A window's first token is not predicted, so a last window of one token is dropped."""
        step = size - len(self.start)
        cuts = range(0, len(self.tokens), step)
        windows = (self.start + self.tokens[at : at + step] for at in cuts)
        return [window for window in windows if len(window) > 1]


def tokenized(corpus: Corpus, tokenizer: Any, least: int = 2) -> TokenizedText:
    text = corpus.text(tokenizer, _MOST_TOKENS, "test")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < least:
        raise RefusedError(
            f"{corpus.name} has {len(tokens)} tokens; perplexity needs {least} or more."
        )
    return TokenizedText(tokens[:_MOST_TOKENS], start_tokens(tokenizer))


def digest(windows: Sequence[Sequence[int]]) -> str:
    return hashlib.sha256(repr(windows).encode()).hexdigest()


def batch_means(by_token: Tensor) -> list[float]:
    return [float(batch.mean()) for batch in by_token.double().tensor_split(BATCHES)]


def summarized(losses: Tensor) -> Losses:
    return Losses(perplexity=float(losses.double().mean().exp()), batches=batch_means(losses))
