"""The model that an engine is compared with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.dtypes import dtype_name, dtype_of
from ...checkpoint.reader import Checkpoint
from ...checkpoint.rebuild import LayerRef, attention_path, rebuild_model
from ...checkpoint.schema import DAMAGED, Layer, Operand
from ...checkpoint.witness import check_witnesses
from ...methods.departures import Neighbours
from ...methods.layer import MethodLayer, is_mx
from ...models.architectures import Architecture, architecture_of
from ...models.names import block_of, expert_of, in_block, in_tower
from ...models.offloading import Offloaded
from ...numerics.linear import Evaluation, Overrides, StoredLayer
from .adapter import Adapter
from .attention import AttentionRef, stored_attention

# Runs one whole layer of the reference on an input.
Evaluate = Callable[[Tensor, Overrides | None], Evaluation]

KEPT_WEIGHT_BYTES = 1 << 29
# By the manifest's `origin`.
_DESCRIPTIONS = {
    None: "rebuilt from the checkpoint, and checked against Brevitas' witnesses",
    "converted": "rebuilt from a converted checkpoint, which has no witnesses: neither its "
    "arithmetic nor what `convert` assumed was checked against Brevitas",
}


def no_layer(name: str, device: torch.device) -> Evaluate:
    """The `evaluator` of a reference that evaluates no layer by itself."""
    raise KeyError(name)


@dataclass(frozen=True)
class Reference:
    description: str
    model: Any  # a transformers model
    architecture: Architecture
    # The layers that are compared one by one, by their names in the checkpoint.
    layers: Mapping[str, Layer]
    # For the path of each of their modules in `model`, the layer that it is.
    modules: Mapping[str, LayerRef]
    # Given a layer's name and a device, the function that runs the layer there.
    evaluator: Callable[[str, torch.device], Evaluate]
    # An engine must show every other layer. It may fuse one of these into another kernel, and the
    # reference then computes that layer as part of the op around it.
    float_layers: Collection[str] = ()
    # Buffers, by name, to use in place of the model's own. The description says why.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    # Given a quantized layer's name, its tensors in the checkpoint. A failure's file has them.
    stored: Callable[[str], StoredLayer] | None = None
    # The quantized attention layers, by their names in the checkpoint.
    attention: Mapping[str, AttentionRef] = field(default_factory=dict)
    # The LoRA adapters that requests are spread over, besides the model itself.
    adapters: Sequence[Adapter] = ()
    # The layers that another method has quantized, experts included, by their names.
    method_layers: Mapping[str, MethodLayer] = field(default_factory=dict)
    neighbours: Mapping[str, Neighbours] = field(default_factory=dict)
    # If that method's KV cache is in FP8, the scales that it has, by block and under `k` and `v`.
    kv_scales: Mapping[int, Mapping[str, Tensor]] | None = None
    # The departures of vLLM's that the user allows. The model follows those that are about it.
    accepted: Collection[str] = ()
    # An offloaded tensor is read only once, so that all copies of the model share its memory.
    _values: dict[int, Tensor] = field(default_factory=dict, init=False)

    def is_quantized(self, name: str) -> bool:
        return name not in self.float_layers

    @property
    def quantized(self) -> bool:
        """Whether the engine serves it through a quantization method."""
        return self.stored is not None

    @cached_property
    def method_blocks(self) -> set[int]:
        """Those whose experts are among the `method_layers`."""
        return {block_of(name) for name in self.method_layers if expert_of(name) is not None}

    @property
    def has_method_codes(self) -> bool:
        """Whether another method quantizes activations, or vLLM may do so for it."""
        layers = self.method_layers.values()
        return self.kv_scales is not None or any(x.inputs or is_mx(x.weights) for x in layers)

    @cached_property
    def _block_numbers(self) -> dict[int, int]:
        pairs = ((path, ref.name) for path, ref in self.modules.items() if not in_tower(path))
        numbers = {block_of(f".{a}"): block_of(f".{b}") for a, b in pairs if in_block(a)}
        return numbers if any(ours != theirs for ours, theirs in numbers.items()) else {}

    def engine_block(self, path: str) -> int | None:
        """The number of a module's block in the checkpoint, which may leave some blocks out."""
        own = block_of(f".{path}.")
        return self._block_numbers.get(own) if self._block_numbers else own

    @cached_property
    def operands(self) -> dict[str, tuple[AttentionRef, Operand]]:
        """The quantized attention layers again, by the name of each operand."""
        refs = self.attention.values()
        return {own.name: (ref, x) for ref in refs for x, own in ref.layer.operands.items()}

    @cached_property
    def offloaded(self) -> Offloaded:
        return Offloaded(self.model)

    def values_of(self, name: str, tensor: Tensor) -> Tensor:
        """One of the model's tensors as the reference uses it, on the CPU."""
        if not tensor.is_meta:
            return self.buffers.get(name, tensor).detach().cpu()
        if id(tensor) not in self._values:
            self._values[id(tensor)] = self.offloaded.read(tensor, name).cpu()
        return self._values[id(tensor)]


def rebuilt_reference(
    checkpoint: Checkpoint,
    way_out: str = DAMAGED,
    dtype: torch.dtype | None = None,
    whole: Checkpoint | None = None,
) -> Reference:
    """A reference that needs no Brevitas, made from the checkpoint's own tensors.

    Its quantizers are our code, so they must first reproduce the witnesses that Brevitas left.
    With another `dtype` than the checkpoint's, it casts the tensors as an engine does. A checkpoint
    that was cut from a `whole` one has no witnesses of its own.
    """
    served = dtype or checkpoint.dtype

    def read(name: str) -> Tensor:
        tensor = checkpoint.read_float(name)
        return tensor.to(served) if tensor.dtype == checkpoint.dtype else tensor

    def cast(layer: Layer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: tensor.to(dtype_of(layer, key, served)) for key, tensor in tensors.items()}

    def load(name: str) -> StoredLayer:
        stored = checkpoint.load(name)
        return replace(stored, tensors=cast(checkpoint.layers[name], stored.tensors))

    def evaluator(name: str, device: torch.device) -> StoredLayer:
        return load(name).to(device)

    # Each workload needs each weight, so a model that has room for them decodes them once.
    weights = sum(x.in_features * x.out_features for x in checkpoint.layers.values())
    has_room = weights * served.itemsize <= KEPT_WEIGHT_BYTES
    check_witnesses(checkpoint)
    model, modules = rebuild_model(checkpoint, read, way_out, served)
    attention = {
        name: stored_attention(
            layer,
            attention_path(model, name, way_out),
            {x: cast(own, checkpoint.read_extras(own)) for x, own in layer.operands.items()},
        )
        for name, layer in checkpoint.attention.items()
    }
    description = _DESCRIPTIONS[(whole or checkpoint).manifest.origin]
    if served != checkpoint.dtype:
        description += (
            f". It is cast to {dtype_name(served)}, and Brevitas evaluated this model in "
            f"{dtype_name(checkpoint.dtype)}, so its values are not those that Brevitas gave"
        )
    return Reference(
        description,
        model,
        architecture_of(checkpoint.manifest.model_type),
        checkpoint.layers,
        modules,
        cache(evaluator) if has_room else evaluator,
        stored=load,
        attention=attention,
    )
