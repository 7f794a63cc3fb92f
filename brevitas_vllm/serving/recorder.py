"""A worker extension that records what a live engine computes, on each rank."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lockstep.recording import Call, Recording, Step, kept
from ..numerics.tensors import Quantized
from .fused import FusedLinear
from .linear import served_layers


def _watch_layer(layer: Any, recording: Recording) -> None:
    fused: FusedLinear = layer.brevitas
    # Taken at the kernel's door, so these are the codes that were multiplied.
    operands: dict[nn.Module, Tensor | Quantized] = {}

    def record(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x = kept(args[0])
        for part in fused.parts:
            operand = operands.pop(part.kernel)
            quantized = None
            if isinstance(operand, Quantized):
                quantized = replace(
                    operand,
                    codes=kept(operand.codes),
                    scale=kept(operand.scale),
                    zero_point=None if operand.zero_point is None else kept(operand.zero_point),
                )
            for at in part.placements:
                recording.steps[-1].calls[at.name] = Call(
                    x=x,
                    shard=fused.shard,
                    quantized=quantized,
                    output=kept(output[:, at.outputs]),
                    rows=at.rows,
                    bias_deferred=layer.skip_bias_add,
                )

    fused.register_forward_hook(record)
    for part in fused.parts:
        part.kernel.register_forward_pre_hook(lambda kernel, a: operands.update({kernel: a[0]}))
        recording.kernels.update({at.name: part.kernel.name for at in part.placements})


def _watch_model(model: Any, recording: Recording) -> None:
    def begin_step(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "positions"), args, strict=False)) | kwargs
        recording.steps.append(Step(inputs["input_ids"].tolist(), inputs["positions"].tolist()))

    compute_logits: Callable[..., Tensor | None] = model.compute_logits

    def record_logits(*args: Any, **kwargs: Any) -> Tensor | None:
        logits = compute_logits(*args, **kwargs)
        recording.steps[-1].logits = None if logits is None else kept(logits)
        return logits

    model.register_forward_pre_hook(begin_step, with_kwargs=True)
    model.compute_logits = record_logits


class Recorder:
    """vLLM mixes this into its worker class, hence the long names."""

    def brevitas_start_recording(self: Any) -> None:
        model = self.get_model()
        self._brevitas_recording = Recording()
        _watch_model(model, self._brevitas_recording)
        for layer, _ in served_layers(model):
            _watch_layer(layer, self._brevitas_recording)
            tensors: list[torch.Tensor] = [*layer.parameters(), *layer.buffers()]
            self._brevitas_recording.weight_bytes += sum(tensor.nbytes for tensor in tensors)

    def brevitas_take_recording(self: Any) -> bytes:
        """Bytes, so that ranks on other machines need no shared disk."""
        recording: Recording = self._brevitas_recording
        return recording.to_bytes()
