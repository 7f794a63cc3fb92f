"""Has an engine score the text, through vLLM's public interface. This runs in the engine server.

Whole distributions would take gigabytes. So each position has candidates: the original's likeliest
tokens, and a uniform sample of the vocabulary that stands for all others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..vllm_compat import Feature, require

TOP = SAMPLED = 64
_SCORING: dict[str, Any] = {
    "max_tokens": 1,
    "temperature": 0,
    "detokenize": False,
    "flat_logprobs": True,
}


@dataclass(frozen=True)
class Scores:
    """Each array has a row for each predicted token of the text."""

    losses: NDArray[np.float32]
    top_token: NDArray[np.int32]
    candidates: NDArray[np.int32]  # The likeliest come first, and the `SAMPLED` others last.
    logprobs: NDArray[np.float32]  # of the candidates
    vocabulary: int


def _score(llm: Any, windows: Sequence[list[int]], asked: NDArray[np.int32], top: int) -> list[Any]:
    """The ids and log-probabilities of the true and the `top` tokens, and those of `asked`."""
    from vllm import SamplingParams

    require(Feature.SCORING)
    rows = np.split(asked, np.cumsum([len(window) - 1 for window in windows])[:-1])
    parts = []
    # A window runs alone, as it does in Brevitas. A dynamic per-tensor scale would show otherwise.
    for window, own in zip(windows, rows, strict=True):
        sampling = SamplingParams(prompt_logprobs=top, prompt_logprob_token_ids=own, **_SCORING)
        output = llm.generate({"prompt_token_ids": window}, sampling, use_tqdm=False)[0]
        flat = output.prompt_logprobs
        ids = np.array(flat.token_ids, np.int32).reshape(len(own), 1 + top)
        logprobs = np.array(flat.logprobs, np.float32).reshape(ids.shape)
        parts.append((ids, logprobs, output.prompt_token_id_logprobs))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def score_original(windows: Sequence[list[int]], llm: Any) -> Scores:
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    shape = sum(len(window) - 1 for window in windows), SAMPLED
    sampled = np.random.default_rng(0).integers(vocabulary, size=shape, dtype=np.int32)
    ids, logprobs, of_sampled = _score(llm, windows, sampled, min(TOP, vocabulary))
    both = np.hstack([ids[:, 1:], sampled]), np.hstack([logprobs[:, 1:], of_sampled])
    return Scores(-logprobs[:, 0], ids[:, 1], *both, vocabulary)


def score_beside(original: Scores, windows: Sequence[list[int]], llm: Any) -> Scores:
    ids, logprobs, of_candidates = _score(llm, windows, original.candidates, 1)
    both = original.candidates, of_candidates
    return Scores(-logprobs[:, 0], ids[:, 1], *both, original.vocabulary)
