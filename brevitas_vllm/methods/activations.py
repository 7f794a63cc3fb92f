"""Quantizes a layer's input with compressed-tensors, and finds the codes that rounding may flip.

A format says that a scale is dynamic, and seldom how it follows from the values. Each way that an
engine is known to have is a `Rule`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..numerics.method_bounds import QUANTIZER_ERROR
from .layer import FP8_MAX, Args, MethodLayer, is_fp8, is_mx, is_nvfp4

_FP4_MAX = 6


@dataclass(frozen=True)
class Rule:
    name: str
    applies: Callable[[Args], object]
    # From the largest magnitude among its values to a scale. The default is the library's own.
    scale: Callable[[Tensor], Tensor] | None = None
    group_size: int | None = None  # in place of the format's
    per_token: bool = False  # although the format has one scale for the whole input


def _library() -> Any:
    """It is imported only now, since a Brevitas checkpoint is compared without it."""
    return import_module("compressed_tensors.quantization")


def _floored(largest: Tensor) -> Tensor:
    return (largest / FP8_MAX).clamp_min(1 / (FP8_MAX * 512))


def _up_to_power_of_two(scale: Tensor) -> Tensor:
    return scale.log2().ceil().exp2()


def _is_fp8_group(args: Args) -> bool:
    return is_fp8(args) and args.strategy == "group" and not is_mx(args)


def _is_per_tensor(args: Args) -> bool:
    return is_fp8(args) and args.strategy == "tensor"


def _is_mxfp4(args: Args) -> bool:
    return is_mx(args) and args.num_bits == 4


_FLOORED = "the largest value / 448, and at least 1 / (448 * 512)"
LIBRARY = Rule("that of compressed-tensors, in float32", lambda _: True)
RULES = (
    LIBRARY,
    Rule(_FLOORED, lambda args: is_fp8(args) and not is_mx(args), _floored),
    Rule(f"for each token, {_FLOORED}", _is_per_tensor, _floored, per_token=True),
    Rule(
        "the largest value / 127",
        lambda args: (args.type, args.num_bits, args.symmetric) == ("int", 8, True),
        lambda largest: largest / 127,
    ),
    Rule(
        "the largest value / 448, rounded up to a power of two",
        lambda args: is_fp8(args) and args.strategy == "group",
        lambda largest: _up_to_power_of_two(largest / FP8_MAX),
    ),
    # vLLM makes the blocks of FP8 experts smaller if TP would cut through them.
    *(Rule(f"in groups of {n}, {_FLOORED}", _is_fp8_group, _floored, n) for n in (64, 32)),
    Rule(
        "OCP's: the largest value / 4, rounded down to a power of two",
        _is_mxfp4,
        lambda largest: (largest / 4).log2().floor().exp2(),
    ),
    Rule(
        "the largest value / 6, rounded up to a power of two",
        _is_mxfp4,
        lambda largest: _up_to_power_of_two(largest / _FP4_MAX),
    ),
)


def rules_for(args: Args | None, *, in_split_experts: bool = False) -> list[Rule]:
    rules = (rule for rule in RULES if in_split_experts or not rule.group_size)
    return [rule for rule in rules if args and args.dynamic and rule.applies(args)]


@dataclass(frozen=True)
class InputQuantizer:
    """For a matrix whose rows may go to different layers of one format, as those of experts do."""

    layers: Sequence[MethodLayer]
    layer_of_row: Tensor
    batch_of_row: Tensor  # Rows with the same number were in one call of the engine's quantizer.
    rule: Rule = LIBRARY
    ranks: int = 1  # Each of them finds the dynamic scales of its own columns.

    def _of_rows(self, values: Sequence[float | None], like: Tensor) -> Tensor:
        return like.new_tensor(values)[self.layer_of_row].view(-1, 1, 1)

    def _parameters(self, low: Tensor, high: Tensor, global_scale: Tensor | None) -> Any:
        """The scale and the zero-point, from bounds on the values, as [rows, groups, size]."""
        layers, args = self.layers, self.layers[0].inputs
        assert args
        if not args.dynamic:
            scales, zeros = zip(*((x.input_scale, x.input_zero_point) for x in layers), strict=True)
            return self._of_rows(scales, low), self._of_rows(zeros, low)
        low, high = low.amin(2, keepdim=True), high.amax(2, keepdim=True)
        if args.strategy == "tensor" and not self.rule.per_token:
            batch = self.batch_of_row.unique(return_inverse=True)[1].to(low.device)
            index = batch.view(-1, 1, 1).expand_as(low)
            low = torch.zeros_like(low).scatter_reduce(0, index, low, "amin")[batch]
            high = torch.zeros_like(high).scatter_reduce(0, index, high, "amax")[batch]
        if self.rule.scale:
            largest = torch.maximum(-low, high).clamp_min(2.0**-100)
            return self.rule.scale(largest), None
        scale, zero_point = _library().utils.calculate_qparams(low, high, args, global_scale)
        if global_scale is not None:
            # The library replaces a scale of 0, and kernels give its group the codes 0.
            largest = torch.maximum(-low, high) / _FP4_MAX * global_scale
            is_zero = largest.clamp_max(FP8_MAX).to(torch.float8_e4m3fn).float() == 0
            scale = scale.masked_fill(is_zero, 2.0**-100)
        return scale, None if args.symmetric else zero_point

    def __call__(self, x: Tensor, spread: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The fake-quantized float32 values, and how far each of an engine's may be from them.

        `spread` is how far the engine's own input may be from `x`.
        """
        spread = torch.zeros_like(x) if spread is None else spread
        if (args := self.layers[0].inputs) is None:
            return x, spread
        width = x.shape[1]
        size = self.rule.group_size or max(args.group_size or 0, 0) or -(-width // self.ranks)
        x, spread = (pad(each, (0, -width % size)).unflatten(1, (-1, size)) for each in (x, spread))
        spread = spread + QUANTIZER_ERROR * x.abs()
        scales = [each.input_scale for each in self.layers]
        global_scale = 1 / self._of_rows(scales, x) if is_nvfp4(args) else None
        # The values are in groups already, and under this strategy the library just broadcasts.
        flat = args.model_copy(update={"strategy": "tensor"})

        def quantized(values: Tensor, parameters: Any) -> Tensor:
            result: Tensor = _library().fake_quantize(values, *parameters, flat, global_scale)
            return result

        below, above, own = x - spread, x + spread, self._parameters(x, x, global_scale)
        ranges = [(below, above), (above, below)] * bool(args.dynamic)
        values, flips = quantized(x, own), torch.zeros_like(x)
        for parameters in own, *(self._parameters(*each, global_scale) for each in ranges):
            for end in below, above:
                flips = flips.maximum((quantized(end, parameters) - values).abs_())
        return values.flatten(1)[:, :width], flips.flatten(1)[:, :width]


def quantizer_of(
    layer: MethodLayer, batch_of_row: Tensor, rule: Rule = LIBRARY, ranks: int = 1
) -> InputQuantizer:
    return InputQuantizer([layer], torch.zeros_like(batch_of_row), batch_of_row, rule, ranks)


def fake_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """With a static scale, as in a KV cache."""
    args = _library().QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    result: Tensor = _library().fake_quantize(x.float(), scale.float(), None, args)
    return result.to(x.dtype)
