"""The `quantization_config` that compressed-tensors reads, made with that library's classes."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import compressed_tensors
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)

from .schemes import WeightArgs

_FORMATS = {"int": "pack-quantized", "float": "float-quantized"}


def _format(args: WeightArgs) -> str:
    return "nvfp4-pack-quantized" if args.is_nvfp4 else _FORMATS[args.type]


def _library_args(args: WeightArgs) -> Any:
    if args.is_nvfp4:
        return preset_name_to_scheme("NVFP4A16", []).weights
    return QuantizationArgs(**asdict(args), strategy="group" if args.group_size else "channel")


def library_scheme(args: WeightArgs, targets: Iterable[str] = ("Linear",)) -> Any:
    weights = _library_args(args)
    return QuantizationScheme(targets=list(targets), weights=weights, format=_format(args))


def quantization_config(targets: Mapping[str, WeightArgs], ignore: Iterable[str]) -> dict[str, Any]:
    """A lone scheme targets `Linear`, as is usual. Several each list their layers."""
    groups: dict[WeightArgs, list[str]] = {}
    for name, args in targets.items():
        groups.setdefault(args, []).append(name)
    formats = set(map(_format, groups))
    config = QuantizationConfig(
        config_groups={
            f"group_{number}": library_scheme(args, names if len(groups) > 1 else ["Linear"])
            for number, (args, names) in enumerate(groups.items())
        },
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=list(dict.fromkeys(ignore)),
    )
    # Only transformers reads `dequantize`. Without it, release 5.25 rejects the shape of packed
    # zero-points. With it, that release decompresses every layer by the first scheme.
    more = {"version": compressed_tensors.__version__, "dequantize": len(groups) == 1}
    return {**config.model_dump(mode="json"), **more}
