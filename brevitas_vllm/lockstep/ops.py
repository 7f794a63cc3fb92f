"""Judges an op: what the reference computes from recorded values, up to the next recorded one.

transformers defines both the op and its wiring, since it is the model's own forward that runs. If
the engine shows no value between two ops, as after fusing them, they are judged as one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from ..numerics.bounds import (
    Distance,
    attention_bound,
    closest,
    measured_bound,
    op_bound,
    relative_error,
    unit_roundoff,
)
from ..numerics.slopes import SlopeSums, compare_slope, slope_sums
from .findings import GAIN, RELATIVE, SCALE


@dataclass(frozen=True)
class Op:
    name: str
    functions: str  # torch's, of which any one shows that the reference has computed this op
    # How often it may round a value. If that is not known, the bound is measured.
    roundings: int | None = None
    # Whether the others that it is computed with are parts of it, and so go unnamed.
    has_parts: bool = False
    sums_over_keys: bool = False
    has_angles: bool = False


NORM = Op("norm", "rsqrt layer_norm rms_norm group_norm mean", 5)
LINEAR = Op("linear layer", "linear addmm")
ROTARY = Op("rotary embedding", "cos sin polar", 6, has_angles=True)
ACTIVATION = Op("activation", "silu gelu relu leaky_relu tanh sigmoid erf softplus mish", 4)
ATTENTION = Op("attention", "scaled_dot_product_attention softmax", sums_over_keys=True)
# Many ops add, so a sum is named only where it is alone.
RESIDUAL = Op("residual sum", "add add_ __add__ __radd__ __iadd__", 4)
# The wiring between two sites may scale or cast a value.
WIRING = Op("", "", 4)
OPS = (
    Op("recurrent scan", "conv1d", has_parts=True),
    Op("embedding", "embedding", 4),
    NORM,
    LINEAR,
    ROTARY,
    ATTENTION,
    ACTIVATION,
    RESIDUAL,
)
OP_OF_FUNCTION = {function: op for op in OPS for function in op.functions.split()}


def as_one_op(ops: Iterable[Op]) -> Op:
    found = set(ops)
    named = [op for op in OPS if op in (found - {RESIDUAL} or found)]
    if len(named) < 2:
        alone = next(iter(named), WIRING)
        # The reference has then carried the residual stream, which the engine did not show.
        is_after_sums = alone is NORM and RESIDUAL in found
        return replace(alone, roundings=None) if is_after_sums else alone
    *others, last = (op.name for op in named)
    name = next((op.name for op in named if op.has_parts), f"{', '.join(others)} and {last}")
    return Op(name, "", sums_over_keys=ATTENTION in found)


@dataclass(frozen=True)
class Expected:
    """What the reference computes for some rows, from the engine's values before the op."""

    rows: Tensor
    values: Tensor  # in a wider dtype than the engine's
    ops: frozenset[Op] = frozenset()
    by_scale: Tensor | None = None  # for attention, the derivative by the logarithm of its scale

    def take(self, chosen: Tensor) -> "Expected":
        if chosen.all():
            return self
        by_scale = None if self.by_scale is None else self.by_scale[chosen]
        return Expected(self.rows[chosen], self.values[chosen], self.ops, by_scale)


# The ranks, their values at the end of an op, and which of the reference's columns those are.
Actual = tuple[tuple[int, ...], Tensor, slice]
# The measure, the rows that it was taken on, the ranks and the distance.
Measured = tuple[str, Tensor, tuple[int, ...], Distance]
_OWN = ()  # In the place of ranks, this stands for the reference in the engine's dtype.


class OpErrors:
    """Collects one op's errors, batch by batch. Its bound is known only after the last."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._ops, self._width = dtype, set[Op](), 0
        self._errors: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._slopes: dict[tuple[int, ...], dict[str, list[SlopeSums]]] = defaultdict(dict)
        self._slope_rows: list[Tensor] = []

    @property
    def op(self) -> Op:
        return as_one_op(self._ops)

    def add(
        self, expected: Expected, rounded: Tensor, actual: Iterable[Actual], in_slope: Tensor
    ) -> None:
        """`rounded` is the reference's own result in the engine's dtype, to show what that does."""
        self._ops, self._width = self._ops | expected.ops, expected.values.shape[1]
        some = expected.take(in_slope)
        self._slope_rows.append(some.rows)
        directions = {GAIN: None} | ({} if some.by_scale is None else {SCALE: some.by_scale})
        for ranks, values, columns in (_OWN, rounded, slice(None)), *actual:
            errors = relative_error(values, expected.values, columns)
            self._errors[ranks].append((expected.rows, errors.nan_to_num(torch.inf, torch.inf)))
            values = values if some is expected else values[in_slope]
            for measure, whole in directions.items():
                direction = None if whole is None else whole[:, columns]
                sums = slope_sums(values, some.values[:, columns], direction)
                self._slopes[ranks].setdefault(measure, []).append(sums)

    def _row_bound(self, own: Tensor, positions: Tensor) -> Tensor:
        op, measured = self.op, measured_bound(float(own.max()), self._dtype)
        if op.roundings is None:
            return attention_bound(measured, (positions + 1) * op.sums_over_keys)
        terms = self._width if op is NORM else 0
        derived = op_bound(op.roundings, self._dtype, terms, positions * op.has_angles)
        # The derivation assumes that terms do not cancel, and the reference shows whether they do.
        return derived if (own <= derived / 2).all() else derived.clamp_min(measured)

    def _allowance(self, measure: str, own: Tensor) -> float:
        """A constant that is rounded to the dtype, such as a cosine near 1, gives a real slope."""
        allowance = 2 * abs(reduce(add, self._slopes[_OWN][measure]).slope)
        if measure == SCALE:  # A back end may round its scale.
            return allowance + unit_roundoff(self._dtype)
        # What an earlier one of several ops has rounded, all later rows of a request may share.
        is_fused = self.op.roundings is None and self.op is not ATTENTION
        return allowance + is_fused * float(own.median()) / 2

    def compare(self, position_of: Tensor) -> Iterator[Measured]:
        if not self._errors:
            return
        rows, own = map(torch.cat, zip(*self._errors[_OWN], strict=True))
        positions = position_of[rows]
        bound = self._row_bound(own, positions)
        terms = int(positions.max()) if self.op.sums_over_keys else self._width
        for ranks in filter(None, self._errors):
            errors = torch.cat([errors for _, errors in self._errors[ranks]])
            yield RELATIVE, rows, ranks, closest(errors, bound)
            slopes = {
                measure: slope
                for measure, pieces in self._slopes[ranks].items()
                for allowance in [self._allowance(measure, own)]
                if (slope := compare_slope(reduce(add, pieces), self._dtype, terms, allowance))
            }
            # A fault in one direction shows a little in another, so the clearest comes first.
            for measure in sorted(slopes, key=lambda each: -slopes[each].share):
                yield measure, torch.cat(self._slope_rows), ranks, slopes[measure]
