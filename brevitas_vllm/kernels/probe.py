"""Compares a kernel with plain torch at load time, before it serves any request.

Kernels that are right on one processor have been wrong on the next, most often at extreme codes.
Triton compiles a program anew for each kind of argument, and vLLM's kernels have a template for
each range of tokens. So a probe makes every kind of call that serving will.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..numerics.bounds import (
    bound_from,
    cancellation_bound,
    closest,
    compare_relative,
    output_bound,
    transform_bound,
)
from ..numerics.invariance import wants_invariance
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec, Rotation, Scheme
from ..numerics.tensors import PackedWeight, Quantized, count_differences, mismatches
from . import synthetic
from .base import SIZE_CLASSES, Grouping, Kernel, RotationKernel, values_of
from .byte_codes import ByteCodes, byte_codes
from .experts import ExpertSteps
from .portable import PortableRotation
from .quantizers import PortableQuantizer, QuantizerKernel

# Our kernels take other paths for one token, for a few, and for many.
TOKENS = 1, 2, 7, 32, 70
# Marlin has a template for each 16 tokens up to 64. CUTLASS and Machete choose by powers of two.
TOKENS_FOR_VLLM = 1, 7, 16, 32, 48, 64, 70, 200, 400, 1000, 2000
_TALLEST = 1 << 14
# Of a larger batch, only this many rows of the output are compared.
_COMPARED = 70
# For batch invariance, these tokens run in smaller batches, and then at the end of a large one.
_INVARIANT_TOKENS, _LARGE_BATCH = 70, 300
# A float32 sum holds a 16-bit weight exactly beside this many times another. A 16-bit sum does not.
_OUTLIER = 256


def _spread(first: int, last: int, count: int) -> Tensor:
    # While vLLM loads a model, torch's default dtype is the model's, which cannot hold an index.
    return torch.linspace(first, last, count, dtype=torch.float64, device="cpu").long()


def _height(like: PackedWeight, experts: int, whole: bool) -> int:
    """Ours are compiled only for what divides the height, so a lower weight stands for it."""
    height = len(like.packed) // experts
    return height if whole else min(height, -(-_TALLEST // experts // 256) * 256 + height % 256)


def _outlier(spec: ActivationSpec | None) -> int:
    """The largest power of two up to `_OUTLIER` that is a code with either sign, or else 0."""
    if spec is None:
        return _OUTLIER
    largest = int(min(_OUTLIER, spec.element.max_value, -spec.element.min_value))
    return 1 << largest.bit_length() >> 1


def _counts(tokens: Sequence[int], grouping: Grouping | None) -> Sequence[int]:
    """For experts, the path depends on the pairs that each has on average."""
    if grouping is None:
        return tokens
    crowded = (SIZE_CLASSES[0] * grouping.experts // grouping.top_k // 16 + 1) * 16
    return sorted({1, 3, 16, crowded, crowded + 1})


def _exact_weights(block: PackedWeight) -> tuple[Tensor, Tensor]:
    """Brevitas' weights, and those of a kernel that decodes in float32 and rounds once.

    They differ only with fractional zero-points.
    """
    codes = block.unpack()
    once = replace(codes, codes=codes.codes.float()).dequantize()
    return codes.dequantize().cpu(), once.to(block.scale.dtype).cpu()


class _MatmulProbe:
    """A kernel on a weight that repeats a few rows, so that checking its outputs costs little."""

    def __init__(
        self,
        kernel: type[Kernel],
        like: PackedWeight,
        input_spec: ActivationSpec | None,
        grouping: Grouping | None,
        height: int,
    ) -> None:
        self._block, self._spec, self._grouping = synthetic.weight_like(like), input_spec, grouping
        self._samples = synthetic.input_rows(like.shard.size, like.scale.dtype, like.packed.device)
        self._experts, self._top_k = grouping or (1, 1)
        rows = torch.arange(self._experts * height, device="cpu") % synthetic.ROWS
        self._rows_of_expert = rows.view(self._experts, height)
        self._tested = kernel(given := self._block.take(rows), input_spec)
        # Several kernels are built from the real weight in turn, to be timed.
        for name, tensor in vars(self._block.take(rows)).items():
            if torch.is_tensor(tensor) and not torch.equal(tensor, getattr(given, name)):
                raise ValueError(f"it changes `{name}` of the weight that it is given")
        self._weights = _exact_weights(self._block)

    def _outputs(
        self, x: Tensor | Quantized, tokens: int, bias: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each expert: some of its outputs, their tokens, and its rows of the block."""
        pairs, height = tokens * self._top_k, self._rows_of_expert.shape[1]
        # The first expert and the last share the pairs, and any others get none.
        expert_of_pair = (torch.arange(pairs, device="cpu") % 3 == 0) * (self._experts - 1)
        # On a CPU, an expert with one or two pairs takes a path of its own.
        if tokens <= 3:
            expert_of_pair[3 * min(tokens, 2) :] = 0
        if self._grouping:
            routing = synthetic.routing_of(expert_of_pair, self._experts, self._samples.device)
            actual = self._tested(x, None, routing)
        else:
            actual = self._tested(x, None if bias is None else bias[self._rows_of_expert[0]])
        if (actual.shape, actual.dtype) != ((pairs, height), self._samples.dtype):
            raise ValueError(f"it returns {list(actual.shape)} in {actual.dtype}")
        compared = _spread(0, pairs - 1, min(pairs, _COMPARED))
        for expert in expert_of_pair[compared].unique():
            own = compared[expert_of_pair[compared] == expert]
            yield actual[own].cpu(), own // self._top_k, self._rows_of_expert[expert]

    def input(self, tokens: int) -> Tensor | Quantized:
        order = torch.arange(tokens, device="cpu") % len(self._samples)
        x, takes_codes = self._samples[order], self._tested.takes_codes
        return synthetic.operand(x, self._spec, self._block.shard, takes_codes)

    def bound_fault(self, x: Tensor | Quantized, bias: Tensor | None) -> str | None:
        all_values, weight = values_of(x), self._weights[0]
        for actual, tokens, rows in self._outputs(x, len(all_values), bias):
            values = all_values[tokens].cpu()
            # On the extreme codes, a matmul in float32 would round the same way at every term.
            expected = values.double() @ weight.double().T + (0 if bias is None else bias.cpu())
            usable = expected.to(actual.dtype).isfinite().all(1)
            if not usable.any():
                continue
            bound = output_bound(values[usable], weight, bias, Scheme(self._block.spec, self._spec))
            for measure, distance in bound.compare(actual[usable], expected[usable], rows).items():
                if not distance.ok:
                    return f"its {measure} error is {distance}"
        return None

    def one_hot_fault(self, like: Tensor | Quantized, tokens: int) -> str | None:
        """The bound allows for a rounding of each weight, so it cannot show a wrong rounding."""
        last = self._block.shard.size - 1
        columns = _spread(last, 0, tokens)
        for actual, own, rows in self._outputs(synthetic.one_hot(columns, like), tokens, None):
            brevitas, once = (weight[:, columns[own]].T[:, rows] for weight in self._weights)
            if wrong := int(((actual != brevitas) & (actual != once)).sum()):
                return (
                    f"one-hot inputs show that it changes {wrong / actual.numel():.1%} of weights"
                )
        return None

    def outlier_fault(self, like: Tensor | Quantized, tokens: int, size: int) -> str | None:
        """Every bound assumes sums in float32, and ordinary inputs cannot show that they are not.

        Here two outliers cancel, so the output has the bound of the one small input between them.
        A kernel that rounds a partial sum to 16 bits loses that input.
        """
        columns, weight = _spread(1, self._block.shard.size - 2, tokens), self._weights[0]
        x = synthetic.between_outliers(columns, like, size)
        for actual, own, rows in self._outputs(x, tokens, None):
            if not (tied := rows < synthetic.TIED_ROWS).any():
                continue
            hot = synthetic.one_hot(columns[own], weight.new_empty(len(own), weight.shape[1]))
            scheme = Scheme(self._block.spec, self._spec)
            allowed = output_bound(values_of(hot), weight, None, scheme).worst_case
            allowed += cancellation_bound(size * weight[:, 0])
            error = (actual[:, tied].double() - weight[:, columns[own]].T[:, rows[tied]]).abs()
            if not (distance := closest(error, allowed[:, rows[tied]])).ok:
                return f"inputs with outliers show that it sums in 16 bits: its error is {distance}"
        return None


def batch_dependence(
    kind: type[Kernel], weight: PackedWeight, spec: ActivationSpec | None, grouping: Grouping | None
) -> str | None:
    """Another order of a sum changes few outputs in 16 bits, so this takes the real weight."""
    kernel, (experts, top_k) = kind(weight, spec), grouping or (1, 1)
    sizes, generator = (_LARGE_BATCH, weight.shard.size), torch.Generator().manual_seed(0)
    x = torch.randn(sizes, generator=generator, device="cpu").to(weight.scale)

    def output(tokens: Tensor) -> Tensor:
        operand = synthetic.operand(x[tokens], spec, weight.shard, kind.takes_codes)
        ids = (tokens[:, None] + torch.arange(top_k, device="cpu")).flatten() % experts
        routing = [synthetic.routing_of(ids, experts, x.device)] if grouping else []
        result: Tensor = kernel(operand, None, *routing)
        return result

    every = torch.arange(_LARGE_BATCH, device="cpu")
    expected = output(every)[-_INVARIANT_TOKENS * top_k :]
    for count in TOKENS:
        actual = torch.cat([*map(output, every[-_INVARIANT_TOKENS:].split(count))])
        if wrong := mismatches(actual, expected):
            return (
                f"it is not batch-invariant, since {wrong} outputs differ between batches of "
                f"{count} and {_LARGE_BATCH} tokens"
            )
    return None


@torch.no_grad()
def matmul_fault(
    kernel: type[Kernel],
    like: PackedWeight,
    input_spec: ActivationSpec | None,
    grouping: Grouping | None = None,
    counts: Sequence[int] = TOKENS,
) -> str | None:
    """What the kernel gets wrong on a weight of this format, shape and device, if anything."""
    # vLLM chooses a template by the height too, and on ROCm Triton a binary by the weight's size.
    is_vllms = counts == TOKENS_FOR_VLLM
    height = _height(like, grouping.experts if grouping else 1, whole=is_vllms)
    probe = _MatmulProbe(kernel, like, input_spec, grouping, height)
    bias = torch.linspace(-1, 1, synthetic.ROWS, device="cpu").to(like.scale)
    # A kernel that multiplies codes never forms a weight, and float32 leaves a rounding no room.
    forms_weights = not kernel.takes_codes and like.scale.itemsize == 2
    # vLLM's kernels get the input's values, so for them an outlier need not be a code.
    outlier = _outlier(None if is_vllms else input_spec) if like.shard.size > 2 else 0
    for tokens in _counts(counts, grouping):
        x = probe.input(tokens)
        fault = None if grouping else probe.bound_fault(x, bias)
        fault = fault or probe.bound_fault(x, None)
        if forms_weights:
            fault = fault or probe.one_hot_fault(x, tokens)
            fault = fault or (probe.outlier_fault(x, tokens, outlier) if outlier else None)
        if fault:
            return f"with {tokens} tokens, {fault}"
    del probe  # It holds a weight of the layer's size.
    return batch_dependence(kernel, like, input_spec, grouping) if wants_invariance() else None


def _wrong_parameters(actual: ByteCodes, expected: ByteCodes) -> dict[str, int]:
    """Compares the forms of the scale and the zero-point that a matmul on bytes reads."""
    counts = {"float32 scales that differ": mismatches(actual.token_scale, expected.token_scale)}
    if actual.rest is not None and expected.rest is not None:
        # Between two codes, either is the nearest.
        pairs: list[Any] = [(x.nearest, x.rest) for x in (actual, expected)]
        parts = (torch.cat([rest.abs(), nearest + rest]) for nearest, rest in pairs)
        counts["parts of zero-points that differ"] = mismatches(*parts)
    return counts


def _on_each_rank(
    kind: type[QuantizerKernel],
    spec: ActivationSpec,
    shards: Sequence[Shard],
    with_values: bool,
    x: Tensor,
    *others: Tensor | None,
) -> list[Quantized]:
    """With several ranks, a first round collects what each would send to the others."""
    sent: dict[Shard, Tensor] = {}

    def gather(shard: Shard, own: Tensor) -> Tensor:
        sent[shard] = own
        return torch.cat([sent.get(each, own) for each in shards], dim=1)

    results = []
    for shard in [*shards[1:], *shards]:
        quantizer = kind(spec, shard, partial(gather, shard))
        quantizer.with_values = with_values
        results.append(quantizer(x[:, shard.columns], *others))
    return results[-len(shards) :]


@torch.no_grad()
def quantizer_fault(
    kind: type[QuantizerKernel],
    spec: ActivationSpec,
    shard: Shard,
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    # Ranks that exchange statistics must choose the same quantizer, so each of them probes all.
    shards = shard.of_all_ranks() if spec.dynamic and shard.cuts(spec.group_size) else [shard]
    x = synthetic.input_rows(shard.width, dtype, device)
    # Some divisions flush subnormal numbers to zero.
    x = torch.cat([x, x[2:3] * torch.finfo(dtype).tiny / 4])
    static = synthetic.static_parameters(spec, x)
    # A single token has a single row of scales, for which a kernel may be compiled separately.
    calls: list[tuple[Any, ...]] = [(x, *static), (x[2:3].clone(), *static)]
    if spec.dynamic and static[0] is not None and not spec.depends_on_batch:
        # Each expert has its own global scale, so there is one for each row.
        factors = torch.linspace(0.5, 2, len(x), dtype=dtype, device=device)
        calls.append((x, factors[:, None] * static[0], None))
    if spec.depends_on_batch:
        calls.append((x, *static, torch.arange(len(x), device=device) > 2))
    for with_values, call in product((False, True), calls):
        # The rows that pad a batch may come out as anything.
        real = slice(3 if len(call) > 3 else None)
        both = (
            _on_each_rank(k, spec, shards, with_values, *call) for k in (kind, PortableQuantizer)
        )
        for pair in zip(*both, strict=True):
            actual, expected = (each.of_tokens(real) for each in pair)
            if isinstance(actual, ByteCodes) and actual.codes.dtype == torch.int8:
                # No integer stands for NaN. In float16, a constant row gives such codes, and its
                # infinite zero-point keeps the outputs from being finite.
                expected = replace(expected, codes=expected.codes.nan_to_num(actual.offset))
            counts = count_differences(actual.widened(), expected)
            counts["values that differ"] = mismatches(actual.dequantize(), expected.dequantize())
            if isinstance(actual, ByteCodes):
                counts |= _wrong_parameters(actual, byte_codes(expected, spec.element))
            if wrong := [f"{count} {what}" for what, count in counts.items() if count]:
                return f"it has {wrong[0]}"
    return None


@torch.no_grad()
def rotation_fault(
    kind: type[RotationKernel], spec: Rotation, matrix: Tensor, columns: int
) -> str | None:
    x = synthetic.input_rows(columns, matrix.dtype, matrix.device)
    expected = PortableRotation(spec, matrix)(x)
    usable = expected.isfinite().all(1)
    actual = kind(spec, matrix)(x)[usable]
    distance = compare_relative(actual, expected[usable], transform_bound(spec, x.dtype))
    return None if distance.ok else f"its relative error is {distance}"


@torch.no_grad()
def experts_fault(
    steps: ExpertSteps,
    local_ids: Tensor,
    experts: int,
    table: Tensor | None,
    widths: Sequence[int],
    dtype: torch.dtype,
) -> str | None:
    """For the steps around the matmuls. `widths` are the inputs of gate and up, and of down."""
    device, hidden, intermediate = local_ids.device, *widths
    x = synthetic.input_rows(2 * intermediate, dtype, device)
    outputs = synthetic.input_rows(hidden, dtype, device)
    # The pairs go to this rank's last and first expert, to any of another rank, and to none.
    own, others = (
        (match.nonzero()[:, 0] - 1) for match in (local_ids < experts, local_ids == experts)
    )
    choices = torch.stack([own[-1], own[0], others[-1], own[-1], others[0]])
    ids = choices[torch.arange(len(outputs), device=device) % len(choices)].view(-1, 2)
    routing, gathered = steps.route(ids, local_ids, experts, table)
    local = local_ids[ids.flatten() + 1]
    slots = routing.sorted_pairs[: int(routing.used_slots)]
    filled = (slots < len(local)).nonzero()[:, 0]
    pairs = slots[filled]
    is_routed = (
        torch.equal(routing.expert_of_pair, local)
        and torch.equal(pairs.sort().values.long(), (local < experts).nonzero()[:, 0])
        and torch.equal(routing.expert_of_block[filled // routing.block], local[pairs])
        and (table is None or torch.equal(torch.stack(gathered)[..., 0], table[:, local]))
    )
    if not is_routed:
        return "it sorts pairs to the wrong experts"
    weights = torch.linspace(0.1, 1, len(local), device=device, dtype=torch.float32).view(-1, 2)
    shares = (weights.flatten() * (local < experts)).cpu().double()
    gate, up = x.cpu().double().chunk(2, dim=1)
    weighted = (outputs.cpu().double() * shares[:, None]).view(-1, 2, hidden).sum(1)
    results = {
        "activation": (steps.silu_and_mul(x), silu(gate) * up),
        "weighted sum": (steps.combine(outputs, weights, routing), weighted),
    }
    for name, (actual, precise) in results.items():
        usable = precise.to(dtype).isfinite().all(1)
        bound = bound_from(precise[usable].to(dtype), precise[usable])
        if not (distance := compare_relative(actual[usable], precise[usable], bound)).ok:
            return f"the relative error of its {name} is {distance}"
    return None
