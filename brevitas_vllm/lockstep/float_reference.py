"""A transformers model that is not quantized, as the reference for its own checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from ..checkpoint.rebuild import LayerRef
from ..checkpoint.schema import Kind, Layer
from ..models.architectures import architecture_of, head_of
from ..models.experts import expert_blocks, router_names
from ..models.offloading import Offloaded
from ..models.preparation import as_plain_linear
from ..numerics.linear import Evaluation, Overrides
from ..numerics.specs import Scheme
from .reference import Evaluate, Reference
from .requests import Request
from .segment_model import SegmentModel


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
    offloaded = Offloaded(model)
    for path, module in model.named_modules():
        if module is embedding:
            yield path, "embedding", offloaded.resident(model.get_submodule(path))
        elif f"{path}.".startswith(others) or not isinstance(module, nn.Linear | Conv1D):
            continue
        elif (plain := as_plain_linear(offloaded.resident(module))) is not None:
            yield path, "head" if module is head else "linear", plain


def _evaluator(module: Any, device: torch.device) -> Evaluate:
    tensors = {name: tensor.detach().to(device) for name, tensor in module.named_parameters()}

    def evaluate(x: Tensor, _: Overrides | None) -> Evaluation:
        output = functional_call(module, tensors, x if x.is_floating_point() else x[:, 0])
        return Evaluation(x, tensors["weight"], output, output, tensors.get("bias"))

    return evaluate


def float_reference(model: Any, name_of: Callable[[str], str | None] | None = None) -> Reference:
    """`name_of` gives the checkpoint's name for a module's path. The default is `saved_name`."""
    layers, refs, modules = {}, {}, {}
    for path, kind, module in _float_modules(model):
        if name := name_of(path) if name_of else saved_name(model, path):
            bias: Any = None if getattr(module, "bias", None) is None else "model"
            out_features, in_features = module.weight.shape
            layers[name] = Layer(name, Scheme(), out_features, in_features, bias, kind)
            refs[path], modules[name] = LayerRef(name), module
    return Reference(
        f"the float model in transformers ({type(model).__name__})",
        model,
        architecture_of(model.config.model_type),
        layers,
        refs,
        lambda name, device: _evaluator(modules[name], device),
        quantized=False,
    )


def only_layers_reached(reference: Reference, request: Request) -> Reference:
    """Drop the layers that the request never calls, such as those for images or audio."""
    model, reached = SegmentModel(reference, ()).model, set()
    for path in reference.modules:
        model.get_submodule(path).register_forward_pre_hook(lambda *_, at=path: reached.add(at))
    with torch.no_grad():
        model(**request.model_inputs(), use_cache=False)
    refs = {path: ref for path, ref in reference.modules.items() if path in reached}
    layers = {ref.name: reference.layers[ref.name] for ref in refs.values()}
    return replace(reference, modules=refs, layers=layers)
