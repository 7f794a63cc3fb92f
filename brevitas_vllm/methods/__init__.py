"""Quantization methods other than Brevitas, as their own libraries define them.

To add a method, write a module with a `read` like that of `Reader`, and add a row here. Importing
this package imports no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, cast

from ..errors import RefusedError

if TYPE_CHECKING:
    from .layer import Quantization, StoredTensors


class Reader(Protocol):
    def read(self, config: Mapping[str, Any], tensors: "StoredTensors") -> "Quantization":
        """`config` is the checkpoint's `quantization_config`. No weight is read yet."""


@dataclass(frozen=True)
class Method:
    module: str
    oracle: str  # what decodes the weights
    # What must be installed, and our extra that installs it.
    package: str = "compressed_tensors"
    extra: str = "compressed-tensors"

    def reader(self) -> Reader:
        if find_spec(self.package) is None:
            raise RefusedError(
                f"The reference for this checkpoint needs {self.oracle}. Install the "
                f"`{self.extra}` extra of brevitas-vllm."
            )
        return cast(Reader, import_module(f".{self.module}", __name__))


# By their `quant_method`.
METHODS = {
    "compressed-tensors": Method("compressed", "compressed-tensors"),
    "fp8": Method("fp8", "transformers' Fp8Dequantize"),
    "mxfp4": Method("gpt_oss", "transformers' MXFP4 integration"),
    "modelopt": Method("modelopt", "compressed-tensors, through its converter for ModelOpt"),
    "awq": Method("awq", "compressed-tensors, through its converter for AutoAWQ"),
    "gptq": Method("gptq", "AutoRound's GPTQ layer", "auto_round_extension", "gptq"),
    "quark": Method("quark", "compressed-tensors, which stores the same codes and scales"),
}
