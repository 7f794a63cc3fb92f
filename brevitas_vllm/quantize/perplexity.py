"""A model's perplexity on the user's text, before and after Brevitas has quantized it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from ..errors import RefusedError
from .attention import with_functional_quantizers
from .corpus import Corpus

_WINDOW, _MOST_TOKENS = 2048, 1 << 16


@contextmanager
def _running_on(model: Any, device: torch.device) -> Iterator[None]:
    """A preset's model is offloaded, and runs there already. A recipe's is moved for a while."""
    home = model.device
    if home.type == "meta":
        yield
        return
    model.to(device)
    yield
    model.to(home)


class Perplexity:
    def __init__(self, corpus: Corpus, tokenizer: Any, device: torch.device) -> None:
        """Reads the text now, so that bad input is refused before the model is quantized."""
        text = corpus.text(tokenizer, _MOST_TOKENS, "test")
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) < 2:
            raise RefusedError(
                f"{corpus.name} has {len(tokens)} tokens; perplexity needs 2 or more."
            )
        self._name, self._tokens = corpus.name, tokens[:_MOST_TOKENS]
        # Start each window with the BOS token if the tokenizer adds one: some models need it.
        first = tokenizer("")["input_ids"][:1]
        self._start = first if first == [tokenizer.bos_token_id] else []
        self._device = device
        self._values: list[float] = []

    @torch.no_grad()
    def measure(self, model: Any) -> None:
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", _WINDOW)
        self._window, losses = min(positions, _WINDOW), []
        step = self._window - len(self._start)
        with _running_on(model, self._device), with_functional_quantizers(model):
            for at in tqdm(range(0, len(self._tokens), step), "Perplexity", disable=None):
                ids = torch.tensor(self._start + self._tokens[at : at + step], device=self._device)
                logits = model.eval()(input_ids=ids[None], use_cache=False).logits[0, :-1]
                losses.append(cross_entropy(logits.float(), ids[1:], reduction="none"))
        self._values.append(float(torch.cat(losses).double().mean().exp()))

    def __str__(self) -> str:
        before, after = self._values
        return (
            f"Perplexity on {len(self._tokens):,} tokens of {self._name}, in windows of "
            f"{self._window}: {before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})."
        )
