"""Brevitas' own forward as the oracle: what a live layer computes, observed through hooks."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from brevitas.core.quant.float import FloatQuant
from brevitas.core.quant.int import RescalingIntQuant
from brevitas.core.zero_point import ZeroZeroPoint
from brevitas.nn import QuantLinear
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas.quant_tensor import QuantTensor
from torch import Tensor, nn

from ..lockstep.reference import Reference
from ..numerics.linear import Evaluation
from ..numerics.tensors import Quantized
from ..sharding import Shard


class UnsupportedError(Exception):
    """A cause for refusal. The caller knows the layer, and adds the way out."""


def is_enabled(module: nn.Module) -> bool:
    return isinstance(module, QuantProxyFromInjector) and bool(module.is_quant_enabled)


def quantized_linears(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, QuantLinear) and any(map(is_enabled, module.children()))
    }


def core_of(proxy: Any) -> Any:
    """The module inside a proxy that does the arithmetic, or None if the proxy is off."""
    if not is_enabled(proxy):
        return None
    core = getattr(proxy, "fused_activation_quant_proxy", proxy).tensor_quant
    if not isinstance(core, RescalingIntQuant | FloatQuant):
        raise UnsupportedError(f"its quantizer is a {type(core).__name__}")
    return core


def group_size_of(proxy: Any) -> int | None:
    size = getattr(proxy, "group_size", None)
    if size is not None and proxy.group_dim not in (-1, 1):
        raise UnsupportedError(f"its groups run along dimension {proxy.group_dim}")
    return None if size is None else int(size)


@contextlib.contextmanager
def outputs_of(module: nn.Module | None) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with contextlib.ExitStack() as hooks:
        if module is not None:
            hooks.enter_context(module.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs


@dataclass(frozen=True)
class Observed:
    """What one quantizer computed, in Brevitas' own shapes."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def in_rows(self, like: Tensor, group_size: int | None) -> Quantized:
        """The same as a matrix like `like`, without the zeros that pad the last group."""
        rows, shard = len(like), Shard(like.shape[1])
        groups = shard.group_count(group_size)

        def per_group(values: Tensor) -> Tensor:
            if values.numel() not in (1, rows * groups):
                raise UnsupportedError(
                    f"it has scales or zero-points of shape {list(values.shape)}"
                )
            return values.reshape(-1, 1 if values.numel() == 1 else groups)

        zero_point = None if self.zero_point is None else per_group(self.zero_point)
        codes = self.codes.reshape(rows, -1)[:, : shard.width]
        return Quantized(codes, per_group(self.scale), zero_point, group_size, shard)


def has_zero_point(core: Any) -> bool:
    return not isinstance(core, FloatQuant) and type(core.zero_point_impl) is not ZeroZeroPoint


@contextlib.contextmanager
def observing(proxy: Any) -> Iterator[list[Observed]]:
    """Afterwards, the list holds what the quantizer computed, or nothing if it is off."""
    core = core_of(proxy)
    is_float = isinstance(core, FloatQuant)
    # The codes are what the clamp returns. It also serves an integer zero-point, but earlier.
    clamp = core and (core.float_clamp_impl if is_float else core.int_quant.tensor_clamp_impl)
    found: list[Observed] = []
    with contextlib.ExitStack() as stack:
        clamped = stack.enter_context(outputs_of(clamp))
        if core is not None:

            def record(_: nn.Module, args: Any, result: tuple[Tensor, ...]) -> None:
                codes = clamped[-1][0] if is_float else clamped[-1]
                found.append(
                    Observed(codes, result[1], result[2] if has_zero_point(core) else None)
                )

            stack.enter_context(core.register_forward_hook(record))
        yield found


def _value(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, QuantTensor) else tensor


class LiveLayer:
    """A private copy of a layer, since even a forward pass can change a Brevitas quantizer."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        self.layer = copy.deepcopy(layer).to(device).eval()
        for proxy in filter(is_enabled, self.layer.children()):
            if proxy.export_mode:
                proxy.export_mode = proxy.skip_create_quant_tensor = False

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Evaluation:
        layer = self.layer
        with (
            observing(layer.input_quant) as observed,
            outputs_of(layer.input_quant) as inputs,
            outputs_of(layer.weight_quant) as weights,
            outputs_of(layer.bias_quant) as biases,
            warnings.catch_warnings(),
        ):
            # Brevitas warns about metadata of its output that nothing here uses.
            warnings.filterwarnings("ignore", "Computing zero point|Could not compute output scale")
            output = _value(layer(x.clone()[None]))[0]
        quantized = observed[0].in_rows(x, group_size_of(layer.input_quant)) if observed else None
        bias = _value(biases[0]).detach() if biases else None
        return Evaluation(
            output, _value(inputs[0])[0], _value(weights[0]).detach(), bias, quantized
        )


def unrounded_frequencies(model: nn.Module) -> dict[str, Tensor]:
    """The rotary frequencies that `model.to(dtype)` has rounded to 16 bits, as vLLM has them."""
    restored = {}
    for name, buffer in model.named_buffers():
        owner, _, own = name.rpartition(".")
        rotary: Any = model.get_submodule(owner)
        if own.endswith("inv_freq") and buffer.itemsize == 2 and hasattr(rotary, "config"):
            fresh = type(rotary)(rotary.config).get_buffer(own)
            if torch.equal(fresh.to(buffer), buffer):
                restored[name] = fresh
    return restored


def live_reference(model: nn.Module) -> Reference:
    layers, frequencies = quantized_linears(model), unrounded_frequencies(model)
    note = ", with its rotary frequencies in float32 again" if frequencies else ""
    return Reference(
        f"the live Brevitas model{note}",
        model,
        tuple(layers),
        lambda name, device: LiveLayer(layers[name], device),
        frequencies,
    )
