"""Quantization methods other than Brevitas, as their own libraries define them.

To add a method, write a module with a `read` like that of `Reader`, and add a row here. Importing
this package imports no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, cast

from packaging.version import Version

from ..errors import RefusedError
from ..utils.packages import installed

if TYPE_CHECKING:
    from .layer import Quantization, StoredTensors

OLDEST_LIBRARY = Version("0.20")


class Reader(Protocol):
    def read(self, config: Mapping[str, Any], tensors: "StoredTensors") -> "Quantization":
        """`config` is the checkpoint's `quantization_config`. No weight is read yet."""


@dataclass(frozen=True)
class Method:
    module: str
    oracle: str  # what decodes the weights
    # What must be installed besides compressed-tensors, and our extra that installs it.
    needs: tuple[str, str] | None = None

    def reader(self) -> Reader:
        if self.needs and find_spec(self.needs[0]) is None:
            raise _lacking(self.oracle, self.needs[1])
        if not has_library():
            raise _lacking(f"compressed-tensors {OLDEST_LIBRARY} or later", "compressed-tensors")
        return cast(Reader, import_module(f".{self.module}", __name__))


def has_library() -> bool:
    """vLLM brings compressed-tensors, but 0.34 has one that is too old."""
    return Version(Version(installed("compressed-tensors") or "0").base_version) >= OLDEST_LIBRARY


def _lacking(what: str, extra: str) -> RefusedError:
    return RefusedError(
        f"The reference for this checkpoint needs {what}. Install the `{extra}` extra of "
        "brevitas-vllm."
    )


# By their `quant_method`.
METHODS = {
    "compressed-tensors": Method("compressed", "compressed-tensors"),
    "fp8": Method("fp8", "transformers' Fp8Dequantize"),
    "mxfp4": Method("gpt_oss", "transformers' MXFP4 integration"),
    "modelopt": Method("modelopt", "compressed-tensors, through its converter for ModelOpt"),
    "awq": Method("awq", "compressed-tensors, through its converter for AutoAWQ"),
    "gptq": Method("gptq", "AutoRound's GPTQ layer", ("auto_round_extension", "gptq")),
    "quark": Method("quark", "compressed-tensors, which stores the same codes and scales"),
}
