"""What every method says about its checkpoint. A format is in compressed-tensors' terms."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ..errors import RefusedError
from ..refusals import REFUSALS

FP8_MAX = 448
Args = Any  # compressed-tensors' `QuantizationArgs`


class StoredTensors(Protocol):
    def names(self) -> Collection[str]: ...
    def shape(self, name: str) -> tuple[int, ...]: ...
    def read(self, name: str) -> Tensor: ...


def is_fp8(args: Args | None) -> bool:
    return bool(args and args.type == "float" and args.num_bits == 8)


def is_mx(args: Args) -> bool:
    return bool(args.scale_dtype == torch.uint8)


def is_nvfp4(args: Args) -> bool:
    return bool(args.strategy == "tensor_group")


def _describe(args: Args) -> str:
    if is_mx(args) or is_nvfp4(args):
        return f"{'MX' if is_mx(args) else 'NV'}FP{args.num_bits}"
    kind = f"{'FP' if args.type == 'float' else 'int'}{args.num_bits}"
    sizes = "x".join(map(str, args.block_structure or [args.group_size]))
    where = f"of {sizes}" if args.strategy in ("group", "block") else ""
    words = "dynamic" * bool(args.dynamic), "asymmetric" * (not args.symmetric)
    return " ".join(filter(None, (*words, kind, "per", args.strategy, where)))


@dataclass(frozen=True, eq=False)
class MethodLayer:
    """A quantized layer. Each of its scales multiplies a code, whichever way it is stored."""

    name: str
    shape: tuple[int, ...]  # of the weight
    tensors: Collection[str]  # the names of all that store it, but for a bias
    weights: Args
    # The library's own decoding, in float32 on the given device.
    dequantize: Callable[[torch.device], Tensor]
    inputs: Args | None = None
    # If one scale covers the whole weight or input. For NVFP4, it is the global scale.
    weight_scale: float | None = None
    input_scale: float | None = None
    input_zero_point: float = 0.0
    block_scales: Callable[[], Tensor] | None = None  # of block FP8
    # Which of such scales vLLM keeps for a fused layer.
    kept_scale: Callable[[Iterable[float]], float] = max

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def scheme(self) -> str:
        inputs = f", {_describe(self.inputs)} inputs" if self.inputs else ""
        return f"{_describe(self.weights)} weights{inputs}"

    @property
    def float_name(self) -> str:
        """The weight's name in a float checkpoint. Stacked experts are no module."""
        return f"{self.name}.weight" if len(self.shape) == 2 else self.name

    @property
    def depends_on_batch(self) -> bool:
        return bool(self.inputs and self.inputs.dynamic and self.inputs.strategy == "tensor")


@dataclass(frozen=True)
class Quantization:
    layers: Sequence[MethodLayer]
    fp8_cache: bool = False  # whether the config makes vLLM keep the KV cache in FP8


def owners(tensors: StoredTensors, *suffixes: str) -> list[str]:
    """The layers that have a tensor with one of these names."""
    parts = (name.rpartition(".") for name in tensors.names())
    return list(dict.fromkeys(layer for layer, _, suffix in parts if suffix in suffixes))


def unsupported(where: str, what: str) -> RefusedError:
    return REFUSALS["method-variant"].error(where, what=what)
