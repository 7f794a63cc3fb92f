"""A model's perplexity on the user's text, before and after Brevitas has quantized it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..checkpoint.provenance import BATCHES, RecordedPerplexity, stored_name
from ..utils.corpus import Corpus
from ..utils.progress import progress_bar
from .attention import with_functional_quantizers
from .windows import digest, summarized, tokenized, window_size


@contextmanager
def _running_on(model: Any, device: torch.device) -> Iterator[None]:
    """A preset's model is offloaded, and runs there already. A recipe's is moved for a while."""
    home = next(model.parameters()).device
    if home.type == "meta":
        yield
        return
    model.to(device)
    yield
    model.to(home)


class Perplexity:
    def __init__(self, corpus: Corpus, tokenizer: Any, device: torch.device) -> None:
        """Reads the text now, so that bad input is refused before the model is quantized."""
        self._corpus, self._text, self._device = corpus, tokenized(corpus, tokenizer), device
        self._losses: list[Tensor] = []

    @torch.no_grad()
    def measure(self, model: Any) -> None:
        self._window, losses = window_size(model.config), []
        with _running_on(model, self._device), with_functional_quantizers(model):
            for window in progress_bar(self._text.windows(self._window), "Perplexity", "window"):
                ids = torch.tensor(window, device=self._device)
                logits = model.eval()(input_ids=ids[None], use_cache=False).logits[0, :-1]
                losses.append(cross_entropy(logits.float(), ids[1:], reduction="none"))
        self._losses.append(torch.cat(losses).cpu())

    def recorded(self, folder: Path) -> RecordedPerplexity | None:
        """For the checkpoint in `folder`. A text that is too short for `evaluate` has no record."""
        if len(self._losses[0]) < BATCHES:
            return None
        before, after = map(summarized, self._losses)
        return RecordedPerplexity(
            text=stored_name(self._corpus.name, folder),
            field=self._corpus.field,
            sha256=digest(self._text.windows(self._window)),
            original=before,
            quantized=after,
        )

    def __str__(self) -> str:
        before, after = (summarized(losses).perplexity for losses in self._losses)
        return (
            f"Perplexity on {len(self._text.tokens):,} tokens of {self._corpus.name}, in windows "
            f"of {self._window}: {before:.3f} before, {after:.3f} after "
            f"({after / before - 1:+.1%})."
        )
