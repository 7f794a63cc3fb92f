"""A worker extension that records what a live engine computes, on each rank."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...lockstep.recording import Call, Recording, Route, Step, kept
from ...models.names import block_of
from ...numerics.probes import probe_rows
from ...numerics.sharding import Shard
from ...numerics.tensors import Quantized
from ...plugin.activation_ops import TransformOp, own_columns
from ...plugin.embedding import PackedEmbedding
from ...plugin.fused_linear import FusedLinear, KernelGroup
from ...plugin.grouped_experts import GroupedLinear
from ...plugin.method import served_layers
from ...plugin.shard_loader import OutputSlice


def _kept_codes(operand: Tensor | Quantized) -> Quantized | None:
    if not isinstance(operand, Quantized):
        return None
    operand = operand.widened()
    zero_point = None if operand.zero_point is None else kept(operand.zero_point)
    return replace(
        operand, codes=kept(operand.codes), scale=kept(operand.scale), zero_point=zero_point
    )


def _unpadded(values: Tensor, place: OutputSlice) -> Tensor:
    return kept(values[:, : len(place.rows)])


def _watch_part(part: KernelGroup, shard: Shard, deferred: bool, recording: Recording) -> None:
    # Taken at the kernel's door, so these are the codes that were multiplied.
    operands: list[Tensor | Quantized] = []
    transformations = [step for step in part.steps if isinstance(step, TransformOp)]

    def record(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x, results = kept(args[0]), args[1]
        stages = tuple(kept(own_columns(results[step], step.result)) for step in transformations)
        quantized = _kept_codes(operands.pop())
        for place in part.places:
            own = _unpadded(output[:, place.outputs.start - part.outputs.start :], place)
            recording.steps[-1].calls[place.name] = Call(
                x, shard, own, place.rows, stages, quantized, deferred, part.kernel_names
            )

    part.kernel.register_forward_pre_hook(lambda _, args: operands.append(args[0]))
    part.register_forward_hook(record)
    recording.kernels.update({place.name: part.kernel.name for place in part.places})


def _watch_grouped(grouped: GroupedLinear, recording: Recording) -> None:
    """Splits the one call into the experts' own."""
    operands: list[Tensor | Quantized] = []
    dynamic = grouped.quantizer and grouped.quantizer.spec.dynamic

    def codes_of(whole: Quantized, own: slice) -> Quantized:
        # The rows of a static scale are copies of the expert's one.
        rows = own if dynamic else slice(own.start, own.start + 1)
        zero_point = None if whole.zero_point is None else whole.zero_point[rows]
        return replace(
            whole, codes=whole.codes[own], scale=whole.scale[rows], zero_point=zero_point
        )

    def record(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x, quantized = kept(args[0]), _kept_codes(operands.pop())
        spans = map(slice, [0, *args[2].tolist()], args[2].tolist())
        for places, own in zip(grouped.places, spans, strict=True):
            for place in places if own.start < own.stop else ():
                call = Call(x[own], grouped.shard, kept(output[own, place.outputs]), place.rows)
                call.quantized, call.kernels = (
                    quantized and codes_of(quantized, own),
                    grouped.kernel_names,
                )
                recording.steps[-1].calls[place.name] = call

    grouped.kernel.register_forward_pre_hook(lambda _, args: operands.append(args[0]))
    grouped.register_forward_hook(record)
    recording.kernels.update({p.name: grouped.kernel.name for own in grouped.places for p in own})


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


def bytes_held(layer: nn.Module) -> int:
    """By storage, so that a view of something larger, or a plain attribute, counts too."""
    attributes = (value for module in layer.modules() for value in vars(module).values())
    tensors = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, attributes)]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def watch_layer(layer: Any, recording: Recording) -> None:
    if isinstance(layer.brevitas, PackedEmbedding):
        _watch_embedding(layer, recording)
    deferred = getattr(layer, "skip_bias_add", False) and layer.bias is not None
    for fused in layer.brevitas.modules():
        for part in fused.parts if isinstance(fused, FusedLinear) else ():
            _watch_part(part, fused.shard, deferred, recording)
        if isinstance(fused, GroupedLinear):
            _watch_grouped(fused, recording)
    if hasattr(layer, "brevitas_output"):
        _watch_outputs(layer.brevitas_output, recording)
    recording.weight_bytes += bytes_held(layer)


def _absorbed_layers(model: nn.Module) -> list[Any]:
    """Those of ours whose weight MLA folds into attention."""
    attentions = (module for module in model.modules() if isinstance(module, MLAAttention))
    return [layer for attention in attentions for layer in served_layers(attention.kv_b_proj)]


def _watch_routing(runner: Any, recording: Recording) -> None:
    """Also of float experts, whose choice can flip just the same."""
    experts, block = runner.routed_experts, block_of(runner.layer_name)
    forward: Callable[..., Tensor] = experts.forward_modular

    def record(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **rest: Any) -> Tensor:
        # transformers has this factor in the weights, and vLLM may apply it to the sum instead.
        weights = kept(topk_weights) * runner.routed_scaling_factor
        recording.steps[-1].routes[block] = Route(kept(x), kept(topk_ids), weights)
        return forward(x=x, topk_weights=topk_weights, topk_ids=topk_ids, **rest)

    experts.forward_modular = record


class _Steps:
    """A model that takes images is given embeddings, so its step begins before its forward pass."""

    def __init__(self, model: Any, steps: list[Step]) -> None:
        self._steps, self._running = steps, False
        model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        model.register_forward_hook(lambda *_: setattr(self, "_running", False))
        self._wrap(model, "embed_multimodal", lambda *_, **__: self._current())
        self._wrap(model, "embed_input_ids", self._before_embedding)
        compute_logits: Callable[..., Tensor | None] = model.compute_logits

        def record_logits(*args: Any, **kwargs: Any) -> Tensor | None:
            logits = compute_logits(*args, **kwargs)
            steps[-1].logits = None if logits is None else kept(logits)
            return logits

        model.compute_logits = record_logits

    @staticmethod
    def _wrap(model: Any, name: str, before: Callable[..., object]) -> None:
        if method := getattr(model, name, None):
            setattr(model, name, lambda *a, **k: (before(*a, **k), method(*a, **k))[1])

    def _current(self) -> Step:
        if not self._steps or (self._steps[-1].positions and not self._running):
            self._steps.append(Step([], []))
        return self._steps[-1]

    def _before_embedding(self, input_ids: Tensor, *_: Any, **__: Any) -> None:
        self._current().tokens = input_ids.tolist()

    def _before_forward(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "positions"), args, strict=False)) | kwargs
        # Later stages of a pipeline get no tokens either.
        if inputs.get("input_ids") is not None:
            self._before_embedding(inputs["input_ids"])
        # With images, positions have an axis each for time, height and width.
        self._current().positions = torch.atleast_2d(inputs["positions"])[0].tolist()
        self._running = True


class Recorder:
    """vLLM mixes this into its worker class, hence the long names."""

    def brevitas_start_recording(self: Any) -> None:
        model = self.get_model()
        self._brevitas_recording = Recording()
        _Steps(model, self._brevitas_recording.steps)
        for module in model.modules():
            if isinstance(module, MoERunner):
                _watch_routing(module, self._brevitas_recording)
        for layer in served_layers(model):
            watch_layer(layer, self._brevitas_recording)
        for layer in _absorbed_layers(model):
            self._brevitas_recording.absorbed += layer.quant_method.names

    def brevitas_take_recording(self: Any) -> bytes:
        """Bytes, so that ranks on other machines need no shared disk."""
        recording: Recording = self._brevitas_recording
        # Some backends take short prompts the way of decoding too, and so never call these.
        for layer in _absorbed_layers(self.get_model()):
            x = probe_rows(layer.input_size, layer.params_dtype)
            layer(x.to(next(layer.brevitas.buffers()).device))
        return recording.to_bytes()
