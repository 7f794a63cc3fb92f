"""A transformers model that is not quantized, as the reference for its own checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from ...checkpoint.rebuild import LayerRef
from ...checkpoint.schema import Kind, Layer
from ...models.architectures import architecture_of, head_of
from ...models.experts import expert_blocks, router_names
from ...models.offloading import Offloaded
from ...models.preparation import as_plain_linear
from ...numerics.linear import Evaluation, Overrides
from ...numerics.specs import Scheme
from ..recordings.requests import Request
from .reference import Evaluate, Reference, no_layer
from .runner import ReferenceRunner


def saved_name(model: Any, path: str) -> str | None:
    """What `save_pretrained` calls a layer, which is the name by which vLLM loads it.

    It is None if transformers does more than rename the weight, such as fusing it with another.
    """
    weight = model.get_submodule(path).weight.detach().to("meta")
    saved = revert_weight_conversion(model, {f"{path}.weight": weight})
    return next((k.removesuffix(".weight") for k, v in saved.items() if v is weight), None)


def _float_modules(model: Any) -> Iterator[tuple[str, Kind, Any]]:
    """The token embedding, and each linear layer but for routers and experts, which have sites."""
    head, vocab_size = head_of(model), model.config.get_text_config().vocab_size
    # A subclass may scale its output, which vLLM does at another point.
    embeddings = (module for module in model.modules() if type(module) is nn.Embedding)
    embedding = next((each for each in embeddings if each.num_embeddings == vocab_size), None)
    others = *router_names(model), *(f"{path}.experts." for path, _ in expert_blocks(model))
    for path, module in model.named_modules():
        if module is embedding:
            yield path, "embedding", module
        elif isinstance(module, nn.Linear | Conv1D) and not f"{path}.".startswith(others):
            yield path, "head" if module is head else "linear", module


def _plain(offloaded: Offloaded, module: Any) -> Any:
    """The module with its values, as `nn.Linear` lays them out. None if it computes more."""
    module = offloaded.resident(module)
    return module if isinstance(module, nn.Embedding) else as_plain_linear(module)


def _evaluator(module: Any, device: torch.device) -> Evaluate:
    tensors = {name: tensor.detach().to(device) for name, tensor in module.named_parameters()}

    def evaluate(x: Tensor, _: Overrides | None) -> Evaluation:
        output = functional_call(module, tensors, x if x.is_floating_point() else x[:, 0])
        return Evaluation(x, tensors["weight"], output, output, tensors.get("bias"))

    return evaluate


def _with_float_layers(
    reference: Reference, found: Iterable[tuple[str, Kind, Any, str | None]]
) -> Reference:
    """Each layer is read when it is compared, so that an offloaded model stays on disk."""
    layers, refs, modules = {}, {}, {}
    for path, kind, module, name in found:
        if name and (plain := _plain(reference.offloaded, module)) is not None:
            bias: Any = None if getattr(plain, "bias", None) is None else "model"
            out_features, in_features = plain.weight.shape
            layers[name] = Layer(name, Scheme(), out_features, in_features, bias, kind)
            refs[path], modules[name] = LayerRef(name), module

    def evaluator(name: str, device: torch.device) -> Evaluate:
        if name not in modules:
            return reference.evaluator(name, device)
        return _evaluator(_plain(reference.offloaded, modules[name]), device)

    return replace(
        reference,
        layers={**reference.layers, **layers},
        modules={**reference.modules, **refs},
        evaluator=evaluator,
        float_layers=frozenset(layers),
    )


def float_reference(model: Any, name_of: Callable[[str], str | None] | None = None) -> Reference:
    """`name_of` gives the checkpoint's name for a module's path. The default is `saved_name`."""
    name_of = name_of or partial(saved_name, model)
    description = f"the float model in transformers ({type(model).__name__})"
    empty = Reference(
        description, model, architecture_of(model.config.model_type), {}, {}, no_layer
    )
    return _with_float_layers(empty, ((*each, name_of(each[0])) for each in _float_modules(model)))


def with_float_head(reference: Reference) -> Reference:
    """Makes a site of a quantized checkpoint's float head, so that it too is checked by samples."""
    heads = (each for each in _float_modules(reference.model) if each[1] == "head")
    found = [(*each, each[0]) for each in heads if each[0] not in reference.modules]
    return _with_float_layers(reference, found) if reference.quantized else reference


def only_layers_reached(reference: Reference, request: Request) -> Reference:
    """Drop the layers that the request never calls, such as those for images or audio."""
    linear = {name for name, layer in reference.layers.items() if layer.kind != "embedding"}
    reached = reference.layers.keys() - linear

    def zeros(name: str, x: Tensor) -> Tensor:
        reached.add(name)
        return x.new_zeros(len(x), reference.layers[name].out_features)

    ReferenceRunner(reference, linear).logits(request.model_inputs(), zeros)
    refs = {path: ref for path, ref in reference.modules.items() if ref.name in reached}
    layers = {ref.name: reference.layers[ref.name] for ref in refs.values()}
    return replace(reference, modules=refs, layers=layers)
