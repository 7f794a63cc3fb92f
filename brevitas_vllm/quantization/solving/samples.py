"""Cuts the calibration text into samples, each of which runs as a request of its own."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import RefusedError
from ...utils.corpus import Corpus, start_tokens
from ..presets import DEFAULT_TOKENS
from ..windows import digest, positions_of, window_size

_WINDOW = _LEAST_TOKENS = 512


@dataclass(frozen=True)
class Calibration:
    samples: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    @property
    def sha256(self) -> str:
        return digest(self.samples)


def first_tokens(samples: Sequence[list[int]], tokens: int) -> list[list[int]]:
    """The first samples, with the last one cut so that they have at most `tokens` in all."""
    taken = []
    for sample in samples:
        if tokens > 1:
            taken.append(sample[:tokens])
        tokens -= len(sample)
    return taken


def read_calibration(
    corpus: Corpus, tokenizer: Any, config: Any, tokens: int | None = None
) -> Calibration:
    """A conversation is one sample, with its template. Other text is cut into windows.

    The samples are shuffled, so that any first few of them come from all over the text.
    """

    def tokenized(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    tokens = tokens or DEFAULT_TOKENS
    conversations, text = corpus.conversations_and_text(tokenizer, tokens)
    samples = [tokenized(each)[: window_size(config)] for each in conversations]
    # Each window begins as a request does, since the first token's activations are unlike others.
    start, body = start_tokens(tokenizer), tokenized(text)
    step = min(_WINDOW, positions_of(config)) - len(start)
    samples += [start + body[at : at + step] for at in range(0, len(body), step)]
    samples = [sample for sample in samples if len(sample) > 1]
    if (found := sum(map(len, samples))) < _LEAST_TOKENS:
        raise RefusedError(
            f"{corpus.name} has {found} tokens; calibration needs {_LEAST_TOKENS} or more."
        )
    if tokens < _LEAST_TOKENS:
        raise RefusedError(f"Calibration needs {_LEAST_TOKENS} tokens or more, and not {tokens}.")
    random.Random(0).shuffle(samples)
    return Calibration(first_tokens(samples, tokens))
