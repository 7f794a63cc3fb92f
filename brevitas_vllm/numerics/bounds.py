"""How far a sound engine may be from Brevitas.

Lockstep, the suite and the kernel probe take all their tolerances from this folder.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear

from .linear import Evaluation
from .sharding import Shard
from .specs import Rotation, Scheme, Transform
from .widening import matmul_dtype

# The RMS bound takes each rounding at its largest, and adds their squares. Where one product
# dominates an output, its four roundings can add up linearly instead, which is at most twice that.
RMS_FACTOR = 2.0
# A measured bound is this many times the reference's own error. The errors of two sound attention
# routines have been seen to differ by a factor of about 3, and this allows twice that.
_MEASURED_FACTOR = 6.0
_FLOOR_ROUNDINGS = 4.0
# A GPU's exponential, error function and reciprocal root are each off by up to this many roundings.
_FUNCTION_ROUNDINGS = 4
# The bound between two float64 runs of one model. It is far above their own rounding errors, and
# below anything that float32 could show.
SAME_IN_FLOAT64 = 2.0**-30
# The probability that the test of a sampler's draws fails a sound one.
_FALSE_ALARM = 1e-9
# A bound needs several copies of the weight, so a large one is done in tiles.
_WEIGHTS_PER_TILE, _LARGE_WEIGHT = 1 << 21, 1 << 18
_VALUES_PER_TILE = 1 << 17


@dataclass(frozen=True)
class Distance:
    """An error and its bound, for the element whose error used most of its bound."""

    error: float
    bound: float
    # The largest share of its bound that each row of the compared tensors used, if they have rows.
    by_row: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        return f"{self.error:.3g}, bound {self.bound:.3g}"

    @property
    def share(self) -> float:
        """The error as a fraction of the bound."""
        if self.ok:
            return self.error / self.bound if self.error else 0.0
        return self.error / self.bound if self.bound > 0 else float("inf")


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def closest(error: Tensor, bound: Tensor) -> Distance:
    """`error` is [rows] or [rows, columns]."""
    error = error.nan_to_num(nan=float("inf"), posinf=float("inf"))
    # An operand that is not finite must not make its own bound infinite.
    bound = bound.nan_to_num(nan=0.0, posinf=0.0).expand_as(error)
    shares = error / bound.clamp_min(torch.finfo(bound.dtype).tiny)
    by_row, columns = shares.reshape(len(shares), -1).max(1)
    row = by_row.argmax()
    at = (row, columns[row])[: error.ndim]
    return Distance(float(error[at]), float(bound[at]), by_row)


def exactly(wrong: Tensor) -> Distance:
    """For a comparison that allows no error. `wrong` counts the mistakes in each row."""
    return Distance(int(wrong.sum()), 0, torch.where(wrong > 0, torch.inf, 0.0))


def _row_norm(rows: Tensor) -> Tensor:
    return cast(Tensor, torch.linalg.vector_norm(rows, dim=-1))


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


@dataclass(frozen=True)
class OutputBound:
    """For each output of a linear layer, the largest and the typical error that rounding makes."""

    worst_case: Tensor
    typical: Tensor

    def of_tokens(self, tokens: Tensor) -> "OutputBound":
        return OutputBound(self.worst_case[tokens], self.typical[tokens])

    def compare(
        self, actual: Tensor, expected: Tensor, outputs: Tensor | slice = slice(None)
    ) -> dict[str, Distance]:
        """Compare `actual` with the given outputs of `expected`, both [tokens, outputs]."""
        if isinstance(outputs, Tensor) and torch.equal(
            outputs.long(), torch.arange(expected.shape[1], device=outputs.device)
        ):
            outputs = slice(None)
        expected = expected.detach().to(self.typical)[:, outputs]
        error = (actual.detach().to(self.typical) - expected).abs_()
        size = _row_norm(expected).clamp_min(torch.finfo(torch.float32).tiny)
        rms_bound = RMS_FACTOR * _row_norm(self.typical[:, outputs])
        return {
            "worst case": closest(error, self.worst_case[:, outputs]),
            "rms": closest(_row_norm(error) / size, rms_bound / size),
        }


def _split(matrix: Tensor, ranks: int) -> list[Tensor]:
    return [matrix[:, shard.columns] for shard in Shard(matrix.shape[1], 0, ranks).of_all_ranks()]


def by_tiles(x: Tensor, weight: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`x @ change(weight).T` in the dtype of `x`, with no copy of the whole weight."""
    tiles = weight.detach().split(_WEIGHTS_PER_TILE // weight.shape[1] + 1)
    return torch.cat([x @ change(tile.to(x)).T for tile in tiles], dim=1)


def output_bound(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scheme: Scheme,
    ranks: int = 1,
    *,
    all_reduced: bool = False,
    output: Tensor | None = None,
    roundings: int = 0,
) -> OutputBound:
    """The bound on `x @ weight.T + bias`, from Brevitas' fake-quantized operands.

    A kernel may skip the roundings that Brevitas makes in decoding each operand. Both sum in
    float32, in any order. Brevitas rounds its result, and each of `ranks` rounds its partial sum.
    A low-rank branch adds one more rounding to each of those. If the output is `all_reduced`, the
    all-reduce may also have rounded after each of its additions. Giving the `output` saves time.
    `roundings` are those of decoding the operands, besides the scheme's.
    """
    u, tiny = unit_roundoff(x.dtype), torch.finfo(x.dtype).tiny
    u_sum, terms = unit_roundoff(torch.float32), x.shape[1] + 1
    roundings += sum(1 + bool(spec.zero_point) for spec in (scheme.weight, scheme.input) if spec)
    # A bound needs few digits, and a large layer's would take longer in float64 than serving it.
    is_narrow = weight.numel() > _LARGE_WEIGHT and x.itemsize == 2
    dtype = torch.float32 if is_narrow else torch.float64
    x = x.detach().to(matmul_dtype(x)) if is_narrow else _exact(x)

    def times(rows: Tensor, matrix: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return by_tiles(rows, matrix, change).to("cpu", dtype)

    def size(values: Tensor) -> Tensor:
        """Below the smallest normal number, a rounding error stops shrinking with the value."""
        return values.abs().clamp_min_(tiny)

    offset = _exact(weight.new_zeros(len(weight)) if bias is None else bias).to(dtype)
    if output is not None and is_narrow and ranks == 1:
        partials = [output.detach().to("cpu", dtype) - offset]
    else:
        pairs = zip(_split(x, ranks), _split(weight, ranks), strict=True)
        partials = [times(columns, weights, lambda tile: tile) for columns, weights in pairs]
    results = [sum(partials, offset), *partials]
    if bias is not None:
        results.append(partials[0] + offset)
    if all_reduced:
        results += [sum(map(torch.abs, partials), offset.abs())] * (ranks - 1)
    rounded = size(torch.stack(results * (2 if scheme.low_rank else 1)))
    ones, x_size = torch.ones_like(x[:1]), size(x)
    total, weight_sums = times(torch.cat([x_size, ones]), weight, size).split([len(x), 1])
    worst_case = (
        ((1 + u) ** roundings - 1) * total
        + 2 * terms * u_sum * (total + offset.abs())
        + u * rounded.sum(0)
    )
    if is_narrow and not roundings:  # Only the float32 sum has this term, and there it is tiny.
        products = total.square()
    else:
        # Equal codes have equal rounding errors. If the other operand's mean is not zero, those
        # errors add up instead of cancelling.
        weight_means = times(ones, weight, lambda tile: tile) / x.shape[1]
        products = times(x_size.square(), weight, lambda tile: size(tile).square_())
        products += (x.to("cpu", dtype).mean(1, True) * weight_sums).square()
        products += (x_size.to("cpu", dtype).sum(1, True) * weight_means).square()
    sums = rounded.square_().sum(0)
    variance = u**2 * (roundings * products + sums) + terms * u_sum**2 * (products + sums) / 3
    return OutputBound(worst_case.mul_(1 + u), variance.sqrt_())


def cancellation_bound(products: Tensor) -> Tensor:
    """What may remain of each product and its negative, in a float32 sum with one other term.

    A matrix unit may truncate, which is two roundings, at each product and at each addition.
    """
    return 8 * unit_roundoff(torch.float32) * _exact(products).abs()


def layer_bound(
    call: Evaluation, scheme: Scheme, ranks: int = 1, *, all_reduced: bool = False
) -> OutputBound:
    """The bound on a layer's output before any output quantizer, with its low-rank branch."""
    own = None if call.low_rank else call.output
    main = output_bound(
        call.x, call.weight, call.bias, scheme, ranks, all_reduced=all_reduced, output=own
    )
    if (branch := call.low_rank) is None:
        return main
    down = output_bound(branch.x, branch.down, None, Scheme(), ranks)
    # Each rank takes its own partial sum through the second factor.
    pairs = zip(_split(branch.x, ranks), _split(branch.down, ranks), strict=True)
    hidden = torch.cat([linear(*pair) for pair in pairs], dim=1)
    up = output_bound(
        hidden, branch.up.repeat(1, ranks), None, Scheme(low_rank=scheme.low_rank), ranks
    )
    gain = _exact(branch.up).abs().T
    variance = main.typical.square() + up.typical.square() + down.typical.square() @ gain.square()
    return OutputBound(main.worst_case + up.worst_case + down.worst_case @ gain, variance.sqrt())


def adapter_bound(
    x: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float, outputs: Sequence[Tensor]
) -> OutputBound:
    """The bound on the sum of the ranks' `outputs`, each a layer's own plus a LoRA adapter's.

    vLLM rounds A to the model's dtype. It rounds B too, and again after multiplying it by the
    scaling, which is itself rounded. Both matmuls sum in float32, in any order. Each rank may round
    its part of the first product, or the sum of all parts, then the second product, and its output.
    """
    u, tiny = unit_roundoff(x.dtype), torch.finfo(x.dtype).tiny
    u_sum, ranks = unit_roundoff(torch.float32), len(outputs)
    x, a, b = _exact(x), _exact(lora_a), _exact(lora_b) * scaling
    parts = [
        own @ columns.T for own, columns in zip(_split(x, ranks), _split(a, ranks), strict=True)
    ]
    # Below the smallest normal number, a rounding error stops shrinking with the value.
    a_size, b_size = a.abs().clamp_min(tiny), b.abs().clamp_min(tiny * max(1, abs(scaling)))
    hidden = torch.stack([*parts, sum(parts[1:], parts[0])][: ranks + (ranks > 1)]).abs() + tiny
    results = [*(part @ b.T for part in parts), *map(_exact, outputs)]
    rounded = torch.stack(results).abs().clamp_min(tiny)

    first_terms, second_terms = x.shape[1] + ranks, a.shape[0]
    first = (u + 2 * first_terms * u_sum) * (x.abs() @ a_size.T) + u * hidden.sum(0)
    second = (4 * u + 2 * second_terms * u_sum) * (hidden.sum(0) + first)
    worst_case = (first + second) @ b_size.T + u * rounded.sum(0)
    squares = hidden.square().sum(0)
    first = (u**2 + first_terms * u_sum**2 / 3) * (x.square() @ a_size.square().T + squares)
    second = (3 * u**2 + second_terms * u_sum**2 / 3) * squares
    variance = (first + second) @ b_size.square().T + u**2 * rounded.square().sum(0)
    return OutputBound(worst_case * (1 + u), variance.sqrt())


def exceeds_rounding(changed: Tensor, precise: Tensor, dtype: torch.dtype) -> bool:
    """Whether any row has moved by more than the smallest bound that an op can have."""
    floor = _FLOOR_ROUNDINGS * unit_roundoff(dtype)
    return bool(changed.numel()) and not compare_relative(changed, precise, floor).ok


def all_reduce_bound(terms: Tensor, casts: int = 1) -> Tensor:
    """For each element of the sum of `terms`, which may round at each addition and each cast."""
    growth: float = (1 + unit_roundoff(terms.dtype)) ** (len(terms) - 1 + casts) - 1
    return growth * _exact(terms).abs().sum(0)


def compare_all_reduce(actual: Tensor, partials: Sequence[Tensor]) -> Distance:
    terms = torch.stack(list(partials))
    return closest((_exact(actual) - _exact(terms).sum(0)).abs(), all_reduce_bound(terms, 0))


def router_bound(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """How far a router's logits may be from exact, for each token as [tokens, 1].

    vLLM holds the weight in the model's dtype, even where transformers keeps it in float32. It
    may also round a softmax's scores before it chooses, which is like moving a logit by u.
    """
    sums = RMS_FACTOR * output_bound(x.float(), weight.float(), None, Scheme()).typical
    exact, held = (linear(_exact(x), _exact(w)) for w in (weight, weight.to(dtype)))
    return (sums + unit_roundoff(dtype) * (held.abs() + 1) + (held - exact).abs()).amax(1, True)


def compare_routing_weights(
    actual: Tensor, expected: Tensor, logit_error: Tensor, dtype: torch.dtype
) -> Distance:
    """Compare routing weights whose logits may differ by up to `logit_error`.

    A weight and the sum that normalizes it can each change by a factor of exp(logit_error).
    """
    relative = (2 * logit_error).expm1() + _FLOOR_ROUNDINGS * unit_roundoff(dtype)
    size = expected.abs().clamp_min(torch.finfo(dtype).tiny)
    return closest((actual - expected).abs() / size, relative)


def transform_bound(spec: Transform, dtype: torch.dtype) -> float:
    """The relative error allowed for each token. A multiplier rounds only once, so it is exact.

    Brevitas' two Hadamard routines round differently. Each may round at every butterfly, after
    the stored matrix and after normalizing; all these steps preserve the norm of an error.
    """
    if not isinstance(spec, Rotation):
        return 0.0
    roundings = (spec.size // spec.order).bit_length() + 1
    variance = (
        roundings * unit_roundoff(dtype) ** 2 + spec.order * unit_roundoff(torch.float32) ** 2
    )
    return RMS_FACTOR * math.sqrt(2 * variance)


def relative_error(actual: Tensor, precise: Tensor, columns: slice = slice(None)) -> Tensor:
    """For each row, how far `actual` is from the given columns of `precise`."""
    # The square of float64's smallest number would be zero.
    tiny = max(torch.finfo(actual.dtype).tiny, torch.finfo(torch.float32).tiny)
    # A few rows at a time stay in the cache, and need no new memory from the system.
    rows, errors = _VALUES_PER_TILE // precise.shape[1] + 1, []
    is_wide_enough = actual.itemsize == 2 and precise.dtype == torch.float32
    tiles = map(Tensor.cpu if is_wide_enough else _exact, precise.split(rows))
    for ours, theirs in zip(actual.split(rows), tiles, strict=True):
        size = _row_norm(theirs).clamp_min(tiny * math.sqrt(precise.shape[1]))
        errors.append(_row_norm(theirs[:, columns] - ours.detach().cpu()) / size)
    return torch.cat(errors).double()


def op_bound(roundings: int, dtype: torch.dtype, terms: int, positions: Tensor | int = 0) -> Tensor:
    """The relative error allowed for a row of an op that rounds each value this often.

    It is the RMS bound of those roundings, of a float32 sum of `terms`, and of a function such as
    the exponential in float32. A rotary angle is a position times a frequency, both in float32.
    """
    in_float32 = terms / 3 + _FUNCTION_ROUNDINGS**2 + torch.as_tensor(positions).double().square()
    variance = (
        roundings * unit_roundoff(dtype) ** 2 + in_float32 * unit_roundoff(torch.float32) ** 2
    )
    return RMS_FACTOR * variance.sqrt()


def measured_bound(own: float, dtype: torch.dtype) -> float:
    """The relative error allowed for a row, where the reference's largest in `dtype` is `own`.

    This is for an op whose error no constant bounds. Attention's grows with its logits.
    """
    return max(_MEASURED_FACTOR * own, _FLOOR_ROUNDINGS * unit_roundoff(dtype))


def bound_from(served: Tensor, precise: Tensor) -> float:
    """The `measured_bound` for the reference's results in the serving dtype and in a wider one."""
    return measured_bound(float(relative_error(served, precise).max()), served.dtype)


def attention_bound(measured: float, keys: Tensor) -> Tensor:
    """A `measured_bound` for queries that attend to this many keys each.

    A back end may add up the keys' weights and their values one by one, as in decode. The reference
    adds them in blocks, which rounds far less. So this has the RMS bound of both float32 sums too.
    """
    sums = RMS_FACTOR * unit_roundoff(torch.float32) * (2 * keys.double() / 3).sqrt()
    return sums.hypot(sums.new_tensor(measured))


def compare_relative(
    actual: Tensor, precise: Tensor, bound: float, columns: slice = slice(None)
) -> Distance:
    """Compare `actual` with the given columns of `precise`, token by token."""
    error = relative_error(actual, precise, columns)
    return closest(error, error.new_tensor(bound))


def logprob_bound(logits: Tensor) -> Tensor:
    """The error of a log-softmax in float32, for each row as [rows, 1].

    The sum may round at each of its terms, in any order. Scaling a logit, taking the largest one
    off, the logarithm and the last subtraction each round a value of at most twice the largest.
    """
    largest = logits.nan_to_num(neginf=0.0).abs().amax(1, True) + math.log(logits.shape[1])
    return unit_roundoff(torch.float32) * (logits.shape[1] + 8 * largest)


def compare_likelihoods(log_ratios: Tensor) -> Distance:
    """Given, for some other distributions, the log of how much likelier they make a set of draws.

    Under the right distribution a ratio has mean 1, so it exceeds 1/p with probability at most p.
    """
    bound = math.log(len(log_ratios) / _FALSE_ALARM)
    return Distance(float(log_ratios.nan_to_num(nan=torch.inf).max().clamp_min(0)), bound)
