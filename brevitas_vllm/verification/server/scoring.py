"""The reference's log-probabilities for a server's answers: as they are, with noise, or faulty."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...lockstep.recordings.recording import Step
from ...lockstep.reference_run import attention_call
from ...lockstep.references.reference import Reference
from ...lockstep.references.runner import ReferenceRunner
from ...lockstep.workloads.server import Answer
from ...models.experts import expert_blocks
from ...numerics.bounds import unit_roundoff
from .answers import LOWEST_LOGPROB

_CPU = torch.device("cpu")
# These limit the memory that logits take. One sequence may be longer than a batch.
_TOKENS_PER_BATCH, _VALUES_PER_TILE = 512, 1 << 20


@dataclass(frozen=True)
class ScaleFault:
    """In each of these modules, the scales of the first half of the outputs are `size` too large.

    It is only half of them, because a norm after the layer would undo a fault in all.
    """

    paths: Collection[str]
    size: float


def has_thresholds(reference: Reference) -> bool:
    """Whether a last bit can flip an activation's code, or a token's choice of experts."""
    has_codes = any(layer.scheme.activations for layer in reference.layers.values())
    has_codes = has_codes or bool(reference.attention) or reference.has_method_codes
    return has_codes or any(expert_blocks(reference.model))


def _tiles(rows: Tensor) -> Sequence[Tensor]:
    return torch.split(rows, _VALUES_PER_TILE // rows.shape[1] + 1)


def _with_noise(values: Tensor, roundoff: float, terms: int, generator: torch.Generator) -> Tensor:
    """Moves each value by up to one rounding, and by what a float32 sum of `terms` may lose."""
    noisy, summed = values.contiguous().clone(), unit_roundoff(torch.float32) * terms**0.5
    for tile in _tiles(noisy.view(-1, noisy.shape[-1])):
        wide = tile.float()
        reach = roundoff * wide.abs() + summed * wide.square().mean(1, keepdim=True).sqrt()
        tile.copy_(wide + reach * torch.empty_like(wide).uniform_(-1, 1, generator=generator))
    return noisy


def _batches(answers: Sequence[Answer], tokens: int) -> Iterator[list[int]]:
    """The indices of answers that run together, with the longest first."""
    batch: list[int] = []
    for index in sorted(range(len(answers)), key=lambda at: -len(answers[at].tokens)):
        if batch and (len(batch) + 1) * len(answers[batch[0]].tokens) > tokens:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _scores(logits: Tensor, ids: Tensor) -> Tensor:
    logprobs = logits.float().log_softmax(1).clamp_min(LOWEST_LOGPROB)
    return torch.cat([logprobs.gather(1, ids), logprobs.topk(ids.shape[1] - 1).values], 1)


def server_scores(answers: Sequence[Answer]) -> Tensor:
    """[positions, values]: the log-probabilities of the tokens named, and then the largest ones.

    A server names its own likeliest tokens, so it has those values twice. The reference may have
    others among its largest, which shows a token that the server has made too unlikely to name.
    """
    logprobs = torch.cat([answer.logprobs for answer in answers])
    return torch.cat([logprobs, logprobs[:, 1:]], 1)


class Scorer:
    """Runs the whole reference on the CPU, on the tokens that the server saw."""

    def __init__(self, reference: Reference) -> None:
        replaced = reference.layers if reference.quantized else reference.method_layers
        self._runner = ReferenceRunner(reference, replaced)
        # Every pass needs every weight, so each is decoded once and kept.
        self._evaluator = cache(lambda name: reference.evaluator(name, _CPU))
        self._operands = reference.operands
        self._step = Step([])
        # In float32, noise would flip too few codes or experts to show what one flip does.
        least = unit_roundoff(torch.bfloat16) if has_thresholds(reference) else 0.0
        self._roundoff = max(unit_roundoff(reference.model.dtype), least)

    def _layer_output(self, name: str, x: Tensor) -> Tensor:
        if name not in self._operands:
            return self._evaluator(name)(x, None).result
        ref, operand = self._operands[name]
        # A softmax needs the queries, keys and values of its own layer, and of no earlier one.
        if operand == "query":
            self._step.calls.clear()
        self._step.calls[name] = call = attention_call(ref, operand, x, self._step, _CPU)
        return call.output

    @contextmanager
    def _noisy(self, seed: int) -> Iterator[None]:
        generator = torch.Generator().manual_seed(seed)

        def add_noise(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            x = args[0] if args else None
            # A lookup rounds nothing, and neither does a module that returns its input.
            is_float = all(isinstance(t, Tensor) and t.is_floating_point() for t in (x, output))
            if not is_float or output is x or x is None:
                return None
            return _with_noise(output, self._roundoff, x.shape[-1], generator)

        with ExitStack() as undo:
            for module in self._runner.model.modules():
                if not any(True for _ in module.children()):
                    undo.enter_context(module.register_forward_hook(add_noise))
                # The last bit of a rotary frequency is multiplied by the position.
                for name, exact in list(module.named_buffers(recurse=False)):
                    if name.endswith("inv_freq"):
                        undo.callback(setattr, module, name, exact)
                        eps = torch.finfo(torch.float32).eps
                        setattr(module, name, _with_noise(exact, eps, 0, generator))
            yield

    @contextmanager
    def _faulty(self, fault: ScaleFault) -> Iterator[None]:
        def scale(_: nn.Module, args: object, output: Tensor) -> Tensor:
            wide = output.to(torch.float32, copy=True)
            wide[..., : wide.shape[-1] // 2] *= 1 + fault.size
            return wide.to(output.dtype)

        with ExitStack() as undo:
            for path, module in self._runner.model.named_modules():
                if path in fault.paths:
                    undo.enter_context(module.register_forward_hook(scale))
            yield

    def scores(
        self, answers: Sequence[Answer], noise: int | None = None, fault: ScaleFault | None = None
    ) -> Tensor:
        """In the layout of `server_scores`. `noise` is a seed, and without one there is none."""
        scores: dict[int, Tensor] = {}
        with ExitStack() as stack:
            if fault:
                stack.enter_context(self._faulty(fault))
            if noise is not None:
                stack.enter_context(self._noisy(noise))
            # The reference's quantized softmax takes one sequence at a time.
            has_softmax = any(operand == "softmax" for _, operand in self._operands.values())
            for batch in _batches(answers, 0 if has_softmax else _TOKENS_PER_BATCH):
                tokens, length = (answers[at].tokens for at in batch), len(answers[batch[0]].tokens)
                # No token attends to those after it, so padding at the end changes nothing.
                ids = torch.tensor([each + each[-1:] * (length - len(each)) for each in tokens])
                # The logits of all of a long prompt would take gigabytes.
                skipped = min(int(answers[at].positions[0]) - 1 for at in batch)
                inputs = {"input_ids": ids, "logits_to_keep": torch.arange(skipped, length)}
                logits = self._runner.logits(inputs, self._layer_output)
                for at, own in zip(batch, logits.chunk(len(batch)), strict=True):
                    named, end = answers[at].ids, len(answers[at].tokens) - 1 - length + len(own)
                    tiles = _tiles(own[end - len(named) : end])
                    scores[at] = torch.cat(list(map(_scores, tiles, named.split(len(tiles[0])))))
        return torch.cat([scores[at] for at in range(len(answers))])
