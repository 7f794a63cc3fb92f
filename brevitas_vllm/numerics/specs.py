"""What a quantizer does, as independent fields. These records are also the formats' schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import FormatError

Rounding = Literal["half_even", "floor", "ceil", "toward_zero", "dpu"]
Statistic = Literal["absmax", "signed_absmax", "range"]
# The largest width of a layer, a group or a rotation. It is far beyond any model's, yet small
# enough that allocating one row is safe.
LARGEST_WIDTH = 1 << 22


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise FormatError(message)


def _check_width(name: str, width: int | None) -> None:
    _require(width is None or 0 < width <= LARGEST_WIDTH, f"{name} must be 1 to {LARGEST_WIDTH}")


def _check_finite(**values: float | None) -> None:
    for name, value in values.items():
        _require(abs(value or 0) < float("inf"), f"{name} must be finite")


def _check_groups(granularity: str, group_size: int | None) -> None:
    grouped = granularity == "group"
    _require(grouped == (group_size is not None), "group_size goes with granularity 'group'")
    _check_width("group_size", group_size)


@dataclass(frozen=True)
class IntFormat:
    bits: int
    signed: bool = True
    narrow: bool = False
    kind: Literal["int"] = "int"

    def __post_init__(self) -> None:
        _require(1 <= self.bits <= 16, f"integers have 1 to 16 bits, not {self.bits}")

    @property
    def min_value(self) -> int:
        return self.narrow - (1 << self.bits - 1) if self.signed else 0

    @property
    def max_value(self) -> int:
        return (1 << self.bits - 1) - 1 if self.signed else (1 << self.bits) - 1 - self.narrow

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"


@dataclass(frozen=True)
class FloatFormat:
    """A signed minifloat with subnormals, saturating at `max_value`."""

    exponent_bits: int
    mantissa_bits: int
    exponent_bias: int
    max_value: float
    kind: Literal["float"] = "float"

    def __post_init__(self) -> None:
        _require(1 <= self.exponent_bits <= 8, "minifloats have 1 to 8 exponent bits")
        _require(0 <= self.mantissa_bits <= 8, "minifloats have 0 to 8 mantissa bits")
        _require(abs(self.exponent_bias) <= 256, "the exponent bias is at most 256")
        _require(0 < self.max_value < float("inf"), "max_value must be positive and finite")

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def min_value(self) -> float:
        return -self.max_value

    @property
    def min_step_exponent(self) -> int:
        return 1 - self.exponent_bias - self.mantissa_bits

    def __str__(self) -> str:
        return f"e{self.exponent_bits}m{self.mantissa_bits}"


Element = IntFormat | FloatFormat


def packed_width(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


@dataclass(frozen=True)
class WeightSpec:
    """How stored codes decode. How Brevitas chose them no longer matters."""

    element: Element
    granularity: Literal["tensor", "channel", "group"]
    group_size: int | None = None
    zero_point: bool = False
    # Along dimension 0, a group is neighbouring outputs of one input column.
    group_dim: Literal[0, 1] = 1

    def __post_init__(self) -> None:
        _check_groups(self.granularity, self.group_size)
        _require(self.group_dim == 1 or self.granularity == "group", "group_dim goes with groups")

    @property
    def columns_per_scale(self) -> int | None:
        """None if the whole row has one scale."""
        return self.group_size if self.group_dim == 1 else 1

    def __str__(self) -> str:
        along = "" if self.group_dim == 1 else " outputs"
        return f"{self.element} per {self.group_size or self.granularity}{along}"


@dataclass(frozen=True)
class ScaleQuantizer:
    """Rounds each dynamic scale to a code of `element` times the layer's stored global scale."""

    element: Element
    rounding: Rounding = "half_even"
    log2_guard: float | None = None
    # Whether it rounds the statistic, before the division that makes that a scale.
    before_division: bool = False
    # Whether a code of zero becomes the smallest positive one.
    nonzero: bool = False

    def __post_init__(self) -> None:
        _check_finite(log2_guard=self.log2_guard)

    @property
    def smallest_code(self) -> float:
        return 2.0**self.element.min_step_exponent if self.element.kind == "float" else 1.0


@dataclass(frozen=True)
class ScaleRule:
    """A dynamic scale is a statistic of the input, clamped and rounded, divided by `divisor`."""

    statistic: Statistic
    divisor: float
    minimum: float | None = None
    power_of_two: Rounding | None = None
    # Taken off the logarithm before it is rounded. Brevitas' "midmax" is "ceil" with an offset.
    log2_offset: float = 0.0
    # The minimum always applies after rounding; Brevitas' grouped quantizers also apply it before.
    minimum_first: bool = False
    quantizer: ScaleQuantizer | None = None

    def __post_init__(self) -> None:
        _require(0 < self.divisor < float("inf"), "divisor must be positive and finite")
        _check_finite(minimum=self.minimum, log2_offset=self.log2_offset)
        _require(
            not (self.power_of_two and self.quantizer and self.quantizer.before_division),
            "a statistic is rounded to a power of two or quantized, and not both",
        )


@dataclass(frozen=True)
class ActivationSpec:
    """An activation quantizer. Without a `dynamic` rule, its scale and zero-point are stored.

    If the rule quantizes its scales, their global scale is stored in the place of a static scale.
    """

    element: Element
    granularity: Literal["tensor", "token", "group"]
    group_size: int | None = None
    dynamic: ScaleRule | None = None
    zero_point: Literal["fractional", "integer"] | None = None
    rounding: Rounding = "half_even"
    # Brevitas builds input quantizers in float32, and they stay so unless the model is cast again.
    # That affects only a per-tensor or global scale and a zero-point, which are then float32.
    float32_scale: bool = False
    # What a minifloat quantizer adds to a magnitude before it takes the logarithm.
    log2_guard: float | None = None

    def __post_init__(self) -> None:
        _check_groups(self.granularity, self.group_size)
        _check_finite(log2_guard=self.log2_guard)
        _require(bool(self.dynamic) or self.granularity == "tensor", "a static scale is per tensor")
        _require(not self.zero_point or self.element.kind == "int", "floats have no zero-point")
        has_scalar = self.granularity == "tensor" or self.stores_scale
        _require(not self.float32_scale or has_scalar, "float32_scale is per tensor")

    @property
    def scale_quantizer(self) -> ScaleQuantizer | None:
        return self.dynamic.quantizer if self.dynamic else None

    @property
    def stores_scale(self) -> bool:
        """Whether each layer has a scale of its own in the checkpoint, static or global."""
        return not self.dynamic or self.scale_quantizer is not None

    @property
    def depends_on_batch(self) -> bool:
        return self.dynamic is not None and self.granularity == "tensor"

    def __str__(self) -> str:
        when = "dynamic" if self.dynamic else "static"
        scales = f" with {self.scale_quantizer.element} scales" if self.scale_quantizer else ""
        return f"{when} {self.element} per {self.group_size or self.granularity}{scales}"


@dataclass(frozen=True)
class Rotation:
    """A normalized Hadamard transform of each `size` columns, after any padding with zeros.

    Its matrix is the Kronecker product of a stored `order` x `order` matrix and a Sylvester matrix.
    """

    size: int
    order: int = 1
    padded_width: int | None = None
    kind: Literal["rotation"] = "rotation"

    def __post_init__(self) -> None:
        _check_width("size", self.size)
        _check_width("padded_width", self.padded_width)
        fits = self.order > 0 and self.size % self.order == 0
        _require(
            fits and (self.size // self.order).bit_count() == 1,
            "a rotation's size is its order times a power of two",
        )

    def __str__(self) -> str:
        padding = f"padding to {self.padded_width} and " if self.padded_width else ""
        return f"{padding}rotation by {self.size}"


@dataclass(frozen=True)
class Multiplier:
    """A stored factor for each input column."""

    kind: Literal["multiplier"] = "multiplier"

    def __str__(self) -> str:
        return self.kind


Transform = Rotation | Multiplier


def widths(columns: int, transforms: Sequence[Transform]) -> list[int]:
    """The width of the row before the first transform, and after each."""
    found = [columns]
    for spec in transforms:
        found.append((isinstance(spec, Rotation) and spec.padded_width) or found[-1])
    return found


@dataclass(frozen=True)
class Scheme:
    """All that is done to one layer. A missing quantizer leaves that value in float.

    The input goes through `transforms` in order, then to its quantizer and to the low-rank branch.
    """

    weight: WeightSpec | None = None
    input: ActivationSpec | None = None
    output: ActivationSpec | None = None
    transforms: tuple[Transform, ...] = ()
    low_rank: int | None = None

    def __post_init__(self) -> None:
        _check_width("low_rank", self.low_rank)
        _require(
            not (self.low_rank and self.output), "a low-rank branch follows no output quantizer"
        )

    @property
    def activations(self) -> dict[str, ActivationSpec]:
        sides = {"input": self.input, "output": self.output}
        return {side: spec for side, spec in sides.items() if spec}

    @property
    def depends_on_batch(self) -> bool:
        return any(spec.depends_on_batch for spec in self.activations.values())

    def __str__(self) -> str:
        parts = [f"weights {self.weight or 'float'}", f"inputs {self.input or 'float'}"]
        parts += map(str, self.transforms)
        parts += [f"rank {self.low_rank} branch"] if self.low_rank else []
        parts += [f"outputs {self.output}"] if self.output else []
        return ", ".join(parts)
