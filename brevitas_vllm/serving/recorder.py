"""A worker extension that records what a live engine computes, on each rank."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lockstep.recording import Call, Recording, Step, kept
from ..numerics.tensors import Quantized
from ..sharding import Shard
from .fused import FusedLinear, Part
from .loading import Place
from .method import served_layers
from .steps import Transformation, own_columns


def _kept_codes(operand: Tensor | Quantized) -> Quantized | None:
    if not isinstance(operand, Quantized):
        return None
    zero_point = None if operand.zero_point is None else kept(operand.zero_point)
    return replace(
        operand, codes=kept(operand.codes), scale=kept(operand.scale), zero_point=zero_point
    )


def _unpadded(values: Tensor, place: Place) -> Tensor:
    return kept(values[:, : len(place.rows)])


def _watch_part(layer: Any, part: Part, recording: Recording) -> None:
    # Taken at the kernel's door, so these are the codes that were multiplied.
    operands: list[Tensor | Quantized] = []
    transformations = [step for step in part.steps if isinstance(step, Transformation)]

    def record(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x, results = kept(args[0]), args[1]
        stages = tuple(kept(own_columns(results[step], step.result)) for step in transformations)
        quantized = _kept_codes(operands.pop())
        deferred = getattr(layer, "skip_bias_add", False) and layer.bias is not None
        for place in part.places:
            own = _unpadded(output[:, place.outputs.start - part.outputs.start :], place)
            recording.steps[-1].calls[place.name] = Call(
                x, layer.brevitas.shard, own, place.rows, stages, quantized, deferred
            )

    part.kernel.register_forward_pre_hook(lambda _, args: operands.append(args[0]))
    part.register_forward_hook(record)
    recording.kernels.update({place.name: part.kernel.name for place in part.places})


def _watch_outputs(outputs: Any, recording: Recording) -> None:
    codes: dict[nn.Module, Tensor] = {}

    def record(_: nn.Module, args: tuple[Any, ...], result: Tensor) -> None:
        for place, quantizer in outputs.quantizers:
            call = recording.steps[-1].calls[place.name]
            call.reduced = _unpadded(args[0][:, place.outputs], place)
            call.output_codes = _unpadded(codes.pop(quantizer), place)
            call.result = _unpadded(result[:, place.outputs], place)

    for _, quantizer in outputs.quantizers:
        quantizer.register_forward_hook(lambda module, _, out: codes.update({module: out.codes}))
    outputs.register_forward_hook(record)


def _watch_embedding(layer: Any, recording: Recording) -> None:
    (name,) = layer.quant_method.names

    def record(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        rows = kept(output.reshape(-1, output.shape[-1]))
        ids, columns = kept(args[0].reshape(-1, 1).long()), torch.arange(rows.shape[1])
        recording.steps[-1].calls[name] = Call(ids, Shard(1), rows, columns, result=rows)

    layer.register_forward_hook(record)
    recording.kernels[name] = "lookup"


def _bytes_held(layer: nn.Module) -> int:
    """By storage, so that a view of something larger, or a plain attribute, counts too."""
    attributes = (value for module in layer.modules() for value in vars(module).values())
    tensors = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, attributes)]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def watch_layer(layer: Any, recording: Recording) -> None:
    if isinstance(layer.brevitas, FusedLinear):
        for part in layer.brevitas.parts:
            _watch_part(layer, part, recording)
    else:
        _watch_embedding(layer, recording)
    if hasattr(layer, "brevitas_output"):
        _watch_outputs(layer.brevitas_output, recording)
    recording.weight_bytes += _bytes_held(layer)


def _watch_model(model: Any, recording: Recording) -> None:
    def begin_step(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "positions"), args, strict=False)) | kwargs
        # Later stages of a pipeline get no tokens.
        tokens = [] if inputs.get("input_ids") is None else inputs["input_ids"].tolist()
        recording.steps.append(Step(tokens, inputs["positions"].tolist()))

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
        for layer in served_layers(model):
            watch_layer(layer, self._brevitas_recording)

    def brevitas_take_recording(self: Any) -> bytes:
        """Bytes, so that ranks on other machines need no shared disk."""
        recording: Recording = self._brevitas_recording
        return recording.to_bytes()
