"""Runs the reference over an engine's sequences, going on from the engine's value after each site.

Errors therefore cannot build up: what arrives at a site has been through one segment only. The
attention site is the exception. It is checked on its own, and also stays part of its segment.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..models.architectures import head_of
from .engine_run import EngineRun
from .float64 import outside_float64_mode
from .reference import Reference
from .requests import AdapterRequest
from .segment_model import SegmentModel
from .sequences import TokenSequence

# These limit the memory of a batch. One sequence may be longer.
_TOKENS_PER_BATCH, _LOGITS_PER_BATCH = 1024, 128
# Is given a site's name, some rows, and what the reference computed there for them.
OnValues = Callable[[str, Tensor, Tensor], None]


@dataclass(frozen=True)
class Batch:
    """Sequences that the reference runs together. Each is padded by repeating its last token.

    The tensors are flat, as the model's linear layers see them.
    """

    inputs: dict[str, Tensor]
    rows: Tensor
    # Whether the row is compared in this batch, which padding and cached tokens are not.
    own: Tensor
    has_logits: Tensor
    adapter: AdapterRequest | None  # All its sequences have the same one.


def _batch(run: EngineRun, sequences: Sequence[TokenSequence]) -> Batch:
    length = len(sequences[0].rows)

    def padded(values: list[int]) -> list[int]:
        return values + values[-1:] * (length - len(values))

    first = replace(run.requests[sequences[0].request_id], tokens=sequences[0].tokens)
    ids = torch.tensor([padded(each.tokens) for each in sequences])
    rows = torch.tensor([padded(each.rows) for each in sequences]).flatten()
    own = torch.tensor([s.first_own <= at < len(s.rows) for s in sequences for at in range(length)])
    has_logits = own & torch.isin(rows, torch.cat(list(run.logit_rows)))
    return Batch(first.model_inputs() | {"input_ids": ids}, rows, own, has_logits, first.adapter)


def _text_batches(run: EngineRun, adapter: AdapterRequest | None) -> Iterator[Batch]:
    with_logits = set(torch.cat(list(run.logit_rows)).tolist())
    ids = {key for key, each in run.requests.items() if each.adapter == adapter and not each.image}
    text = (each for each in run.sequences if each.request_id in ids)
    group, logits = list[TokenSequence](), 0
    for sequence in sorted(text, key=lambda each: -len(each.rows)):
        tokens = (len(group) + 1) * len(group[0].rows) if group else 0
        if tokens > _TOKENS_PER_BATCH or logits > _LOGITS_PER_BATCH:
            yield _batch(run, group)
            group, logits = [], 0
        group.append(sequence)
        logits += len(with_logits.intersection(sequence.rows[sequence.first_own :]))
    if group:
        yield _batch(run, group)


def batches(run: EngineRun) -> Iterator[Batch]:
    for adapter in dict.fromkeys(each.adapter for each in run.requests.values()):
        yield from _text_batches(run, adapter)
    # These come last, because a model may keep an image's positions for its next call.
    yield from (_batch(run, [s]) for s in run.sequences if run.requests[s.request_id].image)


class ReferencePass:
    """The reference in one dtype. Each site first attaches to `model`, and then `run` is called."""

    batch: Batch  # the one that is running

    def __init__(self, reference: Reference, replaced: Collection[str], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model = SegmentModel(reference, replaced, float64=dtype == torch.float64)
        # For each replaced layer, the function from its input to the output to go on with.
        self.layer_outputs: dict[str, Callable[[Tensor], Tensor]] = {}
        # The layers for which that output has the adapters in it already.
        self.adapted_by_engine: set[str] = set()
        if (head := head_of(self.model.model)) is not None:
            head.register_forward_pre_hook(self._only_rows_with_logits)

    def _only_rows_with_logits(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The logits of all of a long prompt would take gigabytes."""
        return args[0].flatten(0, -2)[None, self.batch.has_logits], *args[1:]

    def offer(self, site: str, values: Tensor, among: Tensor | slice = slice(None)) -> None:
        """Hand over what the reference computed for a site, for the batch's rows in `among`."""
        own = self.batch.own[among]
        if own.any():
            own_values = values if own.all() else values.index_select(0, own.nonzero()[:, 0])
            self.on_values(site, self.batch.rows[among][own], own_values)

    def run(self, batch: Batch, on_values: OnValues) -> None:
        self.batch, self.on_values = batch, outside_float64_mode(on_values)
        layer_output = outside_float64_mode(lambda name, x: self.layer_outputs[name](x))
        self.model.logits(batch.inputs, layer_output)
