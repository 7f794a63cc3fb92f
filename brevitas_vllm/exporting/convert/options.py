"""Options for what Brevitas' export does not record. No torch import, so `--help` is quick."""

import argparse
import math
import re
from dataclasses import dataclass, fields

from ...errors import RefusedError

# Values are spelled as in Brevitas, so that users can copy what they passed to it.
_ROUNDINGS = "round", "floor", "ceil", "round_to_zero", "dpu"
LEARNED = "learned_identity", "learned_sigmoid", "learned_hard_sigmoid"
_CHOICES = {
    "dtype": ("float32", "bfloat16", "float16"),
    "scale_rounding": ("floor", "ceil", "round", "midmax"),
    "weight_rounding": _ROUNDINGS + LEARNED,
    "input_rounding": _ROUNDINGS,
}
_HELP = {
    "dtype": "the dtype that Brevitas ran in (default: the narrowest that holds the weights)",
    "scale_rounding": "of dynamic power-of-two scales (default: as MX weights show, or floor)",
    "weight_rounding": "of weights (default: round, or learned_identity)",
    "input_rounding": "of inputs and outputs (default: round)",
    "input_format": "of per-row minifloat inputs, such as float_fnuz_e5m2 (default: the one that "
    "has the recorded largest value)",
    "scaling_min_val": "the floor of scales, or 0 for none (default: 1e-4)",
    "symmetric_unsigned": "unsigned dynamic groups had no zero-point",
    "unquantized_scales": "the scales of dynamic groups were not quantized, as NVFP4's are",
    "quantized_embedding": "the embedding had the weight quantizer of the linear layers",
    "float32_scales": "the model was not cast to its dtype after quantizing, so its input "
    "quantizers stayed in float32",
}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class ConvertOptions:
    """An option left at None or False is inferred from the files, or takes Brevitas' default."""

    dtype: str | None = None
    scale_rounding: str | None = None
    weight_rounding: str | None = None
    input_rounding: str | None = None
    input_format: str | None = None
    scaling_min_val: float | None = None
    symmetric_unsigned: bool = False
    unquantized_scales: bool = False
    quantized_embedding: bool = False
    float32_scales: bool = False

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            if (value := getattr(self, field)) not in (None, *choices):
                raise RefusedError(f"{flag(field)} is {value}; use one of {', '.join(choices)}.")
        named = self.input_format
        if named is not None and not re.fullmatch(r"float_(ocp|fnuz)_e[1-8]m[1-8]", named):
            raise RefusedError(f"--input-format is {named}; use float_ocp_eXmY or float_fnuz_eXmY.")
        if not 0 <= (self.scaling_min_val or 0) < math.inf:
            raise RefusedError(
                f"--scaling-min-val is {self.scaling_min_val}; use a positive number, or 0."
            )

    @property
    def minimum(self) -> float | None:
        return 1e-4 if self.scaling_min_val is None else self.scaling_min_val or None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what Brevitas' export does not record")
    for field in fields(ConvertOptions):
        name, text = flag(field.name), _HELP[field.name]
        if field.default is False:
            group.add_argument(name, action="store_true", help=text)
        elif field.name == "scaling_min_val":
            group.add_argument(name, type=float, metavar="X", help=text)
        elif field.name in _CHOICES:
            group.add_argument(name, choices=_CHOICES[field.name], help=text)
        else:
            group.add_argument(name, metavar="FORMAT", help=text)
