"""Brevitas' own forward as the oracle: what a live layer computes, observed through hooks."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from brevitas.core.quant.float import FloatQuant
from brevitas.core.quant.int import RescalingIntQuant
from brevitas.core.zero_point import ZeroZeroPoint
from brevitas.quant_tensor import QuantTensor
from torch import Tensor, nn

from ...models.offloading import copy_without_hooks
from ...numerics.linear import Evaluation, LowRank, Overrides
from ...numerics.sharding import Shard
from ...numerics.tensors import Quantized
from ...refusals import REFUSALS
from .quant_model import QuantModule, is_enabled

_WEIGHTED = nn.Linear, nn.Embedding


class LayerRefusedError(Exception):
    """A refusal from code that does not know the layer's name. `export_layer` adds that."""

    def __init__(self, key: str, **details: object) -> None:
        super().__init__(key)
        self.refusal, self.details = REFUSALS[key], details


def unknown_quantizer(detail: str) -> LayerRefusedError:
    return LayerRefusedError("unknown-quantizer", detail=detail)


def core_of(proxy: Any) -> Any:
    """The module inside an enabled proxy that does the arithmetic."""
    core = getattr(proxy, "fused_activation_quant_proxy", proxy).tensor_quant
    if not isinstance(core, RescalingIntQuant | FloatQuant):
        raise unknown_quantizer(f"its quantizer is a {type(core).__name__}")
    return core


def has_zero_point(core: Any) -> bool:
    return not isinstance(core, FloatQuant) and type(core.zero_point_impl) is not ZeroZeroPoint


def _value(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, QuantTensor) else tensor


@dataclass(frozen=True)
class QuantizerOutput:
    """What one quantizer computed, in Brevitas' own shapes."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    group_size: int | None

    def transposed(self) -> "QuantizerOutput":
        """Turns a weight's [groups, size, columns] into [columns, groups, size]."""

        def turn(values: Tensor) -> Tensor:
            return values.permute(2, 0, 1) if values.ndim == 3 else values

        zero_point = None if self.zero_point is None else turn(self.zero_point)
        return replace(self, codes=turn(self.codes), scale=turn(self.scale), zero_point=zero_point)

    def in_rows(self, rows: int, columns: int) -> Quantized:
        """Reshape to [rows, columns], and drop the zeros that pad the last group."""
        shard = Shard(columns)
        groups = shard.group_count(self.group_size)

        def per_group(values: Tensor) -> Tensor:
            if values.numel() not in (1, rows * groups):
                raise unknown_quantizer(f"it has scales or zero-points shaped {list(values.shape)}")
            return values.detach().reshape(-1, 1 if values.numel() == 1 else groups)

        zero_point = None if self.zero_point is None else per_group(self.zero_point)
        codes = self.codes.reshape(rows, -1)[:, :columns]
        return Quantized(codes, per_group(self.scale), zero_point, self.group_size, shard)


class Hooks(ExitStack):
    """Hooks that last for one call. Each method returns a list that the call will fill."""

    def output(self, module: nn.Module | None) -> list[Any]:
        seen: list[Any] = []
        if module is not None:
            self.enter_context(module.register_forward_hook(lambda *call: seen.append(call[2])))
        return seen

    def swap_input(self, module: nn.Module, override: Tensor | None) -> list[Tensor]:
        seen: list[Tensor] = []

        def swap(_: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
            seen.append(_value(args[0])[0])
            return None if override is None else (override.clone()[None],)

        self.enter_context(module.register_forward_pre_hook(swap))
        return seen

    def quantizer(self, proxy: Any) -> list[QuantizerOutput]:
        seen: list[QuantizerOutput] = []
        if not is_enabled(proxy):
            return seen
        core = core_of(proxy)
        is_float = isinstance(core, FloatQuant)
        # The codes are what the clamp returns last. An earlier call clamps an integer zero-point.
        clamp = self.output(core.float_clamp_impl if is_float else core.int_quant.tensor_clamp_impl)

        def record(_: nn.Module, args: Any, result: tuple[Tensor, ...]) -> None:
            codes = clamp[-1][0] if is_float else clamp[-1]
            zero_point = result[2] if has_zero_point(core) else None
            seen.append(
                QuantizerOutput(codes, result[1], zero_point, getattr(proxy, "group_size", None))
            )

        self.enter_context(core.register_forward_hook(record))
        return seen


def copy_layer(layer: nn.Module, memo: Mapping[int, Tensor] | None = None) -> nn.Module:
    # Most of a quantizer is its modules' empty tables of hooks, which deepcopy is slow to rebuild.
    fields = (value for module in layer.modules() for value in vars(module).values())
    empty = {id(v): type(v)() for v in fields if isinstance(v, dict | set) and not v}
    # Weights are shared and not copied. The layer's modules refer to each other in cycles, so a
    # copy would stay in memory until a full garbage collection.
    weights = (module.weight for module in layer.modules() if isinstance(module, _WEIGHTED))
    shared = {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in weights}
    return copy_without_hooks(layer, {**empty, **shared, **(memo or {})})


class LiveLayer:
    """A private copy of a layer, since even a forward pass can change a Brevitas quantizer."""

    def __init__(self, quant_module: QuantModule, device: torch.device) -> None:
        values = quant_module.offloaded.memo(quant_module.module, quant_module.path)
        module = copy_layer(quant_module.module, values).to(device).eval()
        self.quant_module = replace(quant_module, module=module)
        self.weight_codes: QuantizerOutput | None = None
        for proxy in filter(is_enabled, self.quant_module.core.children()):
            # Inference mode would put Brevitas' handlers in the place of its ordinary forward.
            if proxy.export_mode:
                proxy.export_mode = proxy.skip_create_quant_tensor = False

    def proxy(self, name: str) -> Any:
        proxy = getattr(self.quant_module.core, f"{name}_quant", None)
        return proxy if is_enabled(proxy) else None

    @torch.no_grad()
    def __call__(self, x: Tensor, overrides: Overrides | None = None) -> Evaluation:
        quant_module, overrides = self.quant_module, overrides or Overrides()
        with Hooks() as hooks, warnings.catch_warnings():
            # Brevitas warns about metadata of its output that nothing here uses.
            warnings.filterwarnings("ignore", "Computing zero point|Could not compute output scale")
            transformed = [
                hooks.swap_input(
                    wrapper.layer, overrides.transformed[index] if overrides.transformed else None
                )
                for index, wrapper in enumerate(quant_module.transforms)
            ]
            arriving = hooks.swap_input(quant_module.core, None)
            proxy = self.proxy("output")
            sums = hooks.swap_input(proxy, overrides.output) if proxy else []
            values = {key: hooks.output(self.proxy(key)) for key in ("input", "weight", "bias")}
            codes = {key: hooks.quantizer(self.proxy(key)) for key in ("input", "weight", "output")}
            batch = x.clone()[None] if x.is_floating_point() else x.T
            result = _value(quant_module.module(batch))[0]

        def operand(key: str) -> Any:
            tensor = (
                _value(values[key][0]) if values[key] else getattr(quant_module.core, key, None)
            )
            return None if tensor is None else tensor.detach()

        def quantized(key: str, like: Tensor) -> Quantized | None:
            return codes[key][0].in_rows(len(like), like.shape[-1]) if codes[key] else None

        self.weight_codes = next(iter(codes["weight"]), None)
        branch = quant_module.correction
        return Evaluation(
            x=operand("input")[0] if values["input"] else arriving[0],
            weight=operand("weight"),
            output=sums[0] if sums else result,
            result=result,
            bias=operand("bias"),
            transformed=[stage[0] for stage in transformed],
            quantized=quantized("input", arriving[0]),
            low_rank=branch and LowRank(arriving[0], branch.l1.weight, branch.l2.weight),
            quantized_output=quantized("output", result),
        )
