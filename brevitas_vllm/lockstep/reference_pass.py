"""Runs the reference over an engine's sequences, going on from the engine's value after each site.

Errors therefore cannot build up: what arrives at a site has been through one op only.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.architectures import head_of
from ..models.names import holds_state, in_tower, is_feed_forward
from ..utils.patching import replaced_attributes
from .ops import Expected
from .recordings.engine_run import EngineRun
from .recordings.requests import AdapterRequest
from .recordings.sequences import TokenSequence
from .references.precise import ops_behind, outside_precise_mode
from .references.reference import Reference
from .references.runner import ReferenceRunner

# These limit the memory of a batch. One sequence may be longer.
_TOKENS_PER_BATCH, _LOGITS_PER_BATCH = 1024, 128
# Is given a site's name, which of its inputs this is if it has several, and what was computed.
OnValues = Callable[[str, str, Expected], None]


@dataclass(frozen=True)
class Batch:
    """Sequences that the reference runs together. Each is padded by repeating its last token.

    The tensors are flat, as the model's linear layers see them.
    """

    inputs: dict[str, Tensor]
    rows: Tensor
    state_rows: Tensor  # A recurrent layer has these in the place of `rows`.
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
    state_rows = torch.tensor([padded(each.state_rows) for each in sequences]).flatten()
    own = torch.tensor([s.first_own <= at < len(s.rows) for s in sequences for at in range(length)])
    has_logits = own & torch.isin(rows, torch.cat(list(run.logit_rows)))
    inputs = first.model_inputs() | {"input_ids": ids}
    return Batch(inputs, rows, state_rows, own, has_logits, first.adapter)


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
    is_running = False

    def __init__(
        self,
        reference: Reference,
        run: EngineRun,
        replaced: Collection[str],
        precise: torch.dtype | None,
    ) -> None:
        self.model, self._run = ReferenceRunner(reference, replaced, precise), run
        self.dtype, self.is_precise = self.model.dtype, precise is not None
        # For each replaced layer, the function from its input to the output to go on with.
        self.layer_outputs: dict[str, Callable[[Tensor], Tensor]] = {}
        # The layers for which that output has the adapters in it already.
        self.adapted_by_engine: set[str] = set()
        if (head := head_of(self.model.model)) is not None:
            head.register_forward_pre_hook(self._only_rows_with_logits)
        modules = dict(self.model.model.named_modules())
        for path in filter(holds_state, modules):
            layer = modules[path.rpartition(".")[0]]
            layer.forward = partial(self._on_state_rows, layer.forward)
        for path, module in modules.items() if run.sampling else ():
            parent = path.rpartition(".")[0]
            is_mlp = is_feed_forward(path) and parent[-1:].isdigit() and not is_feed_forward(parent)
            if is_mlp and any(module.children()) and not in_tower(path):
                module.forward = partial(self._on_kept_rows, module.forward)

    def _only_rows_with_logits(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The logits of all of a long prompt would take gigabytes."""
        return args[0].flatten(0, -2)[None, self.batch.has_logits], *args[1:]

    def _on_state_rows(self, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        with replaced_attributes(self, batch=replace(self.batch, rows=self.batch.state_rows)):
            return forward(*args, **kw)

    def _on_kept_rows(self, forward: Callable[..., Any], x: Tensor, *args: Any, **kw: Any) -> Any:
        """Most of a model's values are inside its MLPs, and a large one has few of their rows."""
        if args or kw or not self.is_running:
            return forward(x, *args, **kw)
        whole, kept = self.batch, self.batch.own & self._run.is_kept[self.batch.rows]
        kept[0] = True  # An empty batch would not run.
        own = {name: getattr(whole, name)[kept] for name in ("rows", "own", "has_logits")}
        with replaced_attributes(self, batch=replace(whole, **own)):
            result = forward(x.flatten(0, -2)[kept].view(*[1] * (x.ndim - 2), -1, x.shape[-1]))
        some, *others = result if isinstance(result, tuple) else [result]
        output = some.new_full((len(kept), some.shape[-1]), torch.nan)
        output[kept] = some.flatten(0, -2)
        output = output.view(*x.shape[:-1], -1) if some.ndim == x.ndim else output
        return (output, *others) if isinstance(result, tuple) else output

    def offer(
        self,
        site: str,
        values: Tensor,
        among: Tensor | slice = slice(None),
        *,
        part: str = "",
        by_scale: Tensor | None = None,
    ) -> None:
        """Hand over what the reference computed for a site, for the batch's rows in `among`."""
        offered = Expected(self.batch.rows[among], values, ops_behind(values), by_scale)
        if (own := self.batch.own[among]).any():
            self.on_values(site, part, outside_precise_mode(offered.take)(own))

    def run(self, batch: Batch, on_values: OnValues) -> None:
        self.batch, self.on_values = batch, outside_precise_mode(on_values)
        layer_output = outside_precise_mode(lambda name, x: self.layer_outputs[name](x))
        with replaced_attributes(self, is_running=True):
            self.model.logits(batch.inputs, layer_output)
