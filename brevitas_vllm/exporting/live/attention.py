"""Reads live attention quantizers into stored tensors, and proves that they compute the same."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from brevitas.function import identity
from brevitas.graph.equalize import functional_rotate_input
from torch import Tensor, nn

from ...checkpoint.schema import OPERANDS, AttentionLayer, Manifest, Operand, attention_layer
from ...checkpoint.witness import operand_witness, witnessed_operands
from ...lockstep.references.attention import AttentionRef, Replace
from ...numerics.activations import quantize
from ...numerics.samples import sample_rows
from ...numerics.specs import Scheme
from ...numerics.tensors import Quantized, count_differences, mismatches
from .attention_modules import QUANTIZERS, QuantAttention
from .layers import naming_refusals, read_activation, run_brevitas
from .live_layer import Hooks, LayerRefusedError, QuantizerOutput, copy_layer, unknown_quantizer
from .wrappers import hadamard

_CPU = torch.device("cpu")
_SAMPLE_HEADS = 2


class LiveQuantizers:
    """Private copies of Brevitas' quantizers, since even a forward pass can change one."""

    def __init__(self, modules: Mapping[Operand, Any], device: torch.device) -> None:
        self.modules: Any = {x: copy_layer(own).to(device).eval() for x, own in modules.items()}
        for module in self.modules.values():
            # Inference mode would put Brevitas' handlers in the place of its ordinary forward.
            if module.act_quant.export_mode:
                module.act_quant.export_mode = module.act_quant.skip_create_quant_tensor = False

    def values(self, operand: Operand, x: Tensor) -> Tensor:
        """From [tokens, heads, head size] to the same. Brevitas takes its keys transposed."""
        batch = x.transpose(0, 1)[None]
        output: Tensor = self.modules[operand]((batch.mT if operand == "key" else batch).clone())
        return (output.mT if operand == "key" else output)[0].transpose(0, 1)

    @torch.no_grad()
    def __call__(self, operand: Operand, x: Tensor) -> Quantized:
        def by_token(part: Any) -> Any:
            if part is None or part.ndim < 4:
                return part
            return (part.movedim(-1, 2) if operand == "key" else part).transpose(1, 2)

        with Hooks() as hooks:
            seen = hooks.quantizer(self.modules[operand].act_quant)
            values = self.values(operand, x).flatten(0, 1)
        parts = map(by_token, (seen[0].codes, seen[0].scale, seen[0].zero_point))
        own = QuantizerOutput(next(parts), next(parts), next(parts), seen[0].group_size)
        fields: dict[str, Any] = vars(own.in_rows(*values.shape)) | {"values": values}
        return Quantized(**fields)


def _sample(head_size: int, dtype: torch.dtype) -> Tensor:
    return sample_rows(head_size, dtype).view(-1, _SAMPLE_HEADS, head_size)


def looks_at_later_tokens(live: LiveQuantizers, operand: Operand, x: Tensor) -> bool:
    """Whether the first token's result changes with the others, which are masked in a softmax."""
    later = torch.cat([x[:1], torch.full_like(x[1:], 1000)])
    first, again = (run_brevitas(partial(live.values, operand), each)[0] for each in (x, later))
    moves_zero = operand == "softmax" and bool(live.values(operand, torch.zeros_like(x)).any())
    return moves_zero or bool(mismatches(first, again))


def _read_quantizer(live: LiveQuantizers, operand: Operand, x: Tensor) -> tuple[Any, Any]:
    if operand not in live.modules:
        return None, {}
    if looks_at_later_tokens(live, operand, x):
        raise LayerRefusedError("later-tokens")
    proxy = live.modules[operand].act_quant
    spec, tensors = read_activation(
        proxy, "input", live(operand, x), -2 if operand == "key" else -1
    )
    assert spec
    if operand == "softmax" and spec.dynamic:
        raise LayerRefusedError("dynamic-softmax")
    if not all(tensor.isfinite() for tensor in tensors.values()):
        raise LayerRefusedError("not-finite", what="scale")
    # Probabilities are far smaller than the other operands.
    for sample in x, x[:1], x.abs() / 256:
        theirs, rows = live(operand, sample), sample.flatten(0, 1)
        ours = quantize(rows, spec, tensors.get("input_scale"), tensors.get("input_zero_point"))
        differences = count_differences(ours, theirs)
        differences["values that differ"] = mismatches(ours.dequantize(), theirs.dequantize())
        for what, count in differences.items():
            if count:
                raise unknown_quantizer(f"the format does not reproduce it ({what}: {count})")
    return spec, tensors


def _read_operand(
    attention: QuantAttention, live: LiveQuantizers, operand: Operand, dtype: torch.dtype
) -> tuple[Scheme, dict[str, Tensor]]:
    spec, tensors = _read_quantizer(live, operand, _sample(attention.head_size, dtype))
    before = getattr(attention.module, f"pre_process_{operand[0]}", identity)
    if before is identity:
        return Scheme(input=spec), tensors
    if before is not functional_rotate_input:
        raise unknown_quantizer(f"it is first changed by {before!r}")
    rotation, matrix = hadamard(attention.head_size)
    return Scheme(input=spec, transforms=(rotation,)), tensors | {"transform_0": matrix.to(dtype)}


@torch.no_grad()
def export_attention(
    name: str, attention: QuantAttention, dtype: torch.dtype
) -> tuple[AttentionLayer, dict[str, Tensor]]:
    """The layer, and its tensors by their whole names."""
    live, schemes = LiveQuantizers(attention.quantizers, _CPU), {}
    tensors: dict[str, Tensor] = {}
    for operand in OPERANDS:
        if operand != "softmax" or operand in live.modules:
            with naming_refusals(f"{name}.{operand}"):
                schemes[operand], own = _read_operand(attention, live, operand, dtype)
            tensors |= {f"{name}.{operand}.{key}": tensor for key, tensor in own.items()}
    with naming_refusals(name):
        return attention_layer(name, attention.head_size, schemes), tensors


def attention_witnesses(
    manifest: Manifest, attention: Mapping[str, QuantAttention], dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for layer in witnessed_operands(manifest):
        parts: Any = layer.name.rpartition(".")
        x, live = _sample(layer.in_features, dtype), attention[parts[0]].quantizers
        own = operand_witness(x.flatten(0, 1), LiveQuantizers(live, _CPU)(parts[2], x))
        tensors |= {f"{layer.name}.witness.{key}": tensor for key, tensor in own.items()}
    return tensors


class _Replacement(nn.Module):
    def __init__(self, operand: Operand, replace: Replace) -> None:
        super().__init__()
        self._operand, self._replace = operand, replace

    def forward(self, x: Tensor) -> Tensor:
        return (
            self._replace("key", x.mT).mT
            if self._operand == "key"
            else self._replace(self._operand, x)
        )


def live_attention(attention: QuantAttention, layer: AttentionLayer) -> AttentionRef:
    """Brevitas' own quantizers, and its own forward around their replacements."""

    def attend(
        replace: Replace, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Any
    ) -> Tensor:
        module = copy.copy(attention.module)
        module._export_mode, module._modules = False, dict.fromkeys(module._modules, nn.Identity())
        module._modules |= {QUANTIZERS[each]: _Replacement(each, replace) for each in OPERANDS[:3]}
        forward = type(module).forward  # accelerate's would run the original module.
        output: Tensor = forward(module, query, key, value, mask, scale=scale, enable_gqa=True)
        return output

    quantizer = partial(LiveQuantizers, attention.quantizers)
    return AttentionRef(layer, attention.path, quantizer, attend)
