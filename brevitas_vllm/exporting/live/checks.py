"""What `export` refuses before it starts, and what it warns of when it is done."""

from collections.abc import Iterator
from typing import Any

import torch
from brevitas.core.scaling.standalone import ParameterFromRuntimeStatsScaling
from torch import nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from ...checkpoint.dtypes import DTYPES
from ...checkpoint.schema import BATCH_WARNING, Manifest, mla_refusal
from ...errors import RefusedError
from ...models.architectures import head_of
from ...models.names import expands_latents, expert_of, in_tower
from ...models.preparation import Expert, router_names
from .float_tensors import float_tensors, is_tied
from .quant_model import QuantModel, QuantModule, is_enabled
from .reference import unrounded_frequencies

# Norms, routers and small projections stay far below this share of a model's parameters.
_LARGE = 0.05
_PREPARE = (
    " If that is not intended, call `brevitas_vllm.prepare` before quantizing: Brevitas sees only "
    "plain nn.Linear."
)
_ROTARY = (
    "Casting the model rounded its rotary frequencies to 16 bits. vLLM keeps them in float32, as "
    "the model was trained, so at long positions it differs from this model. To evaluate what is "
    "served, load the model in its dtype and cast only the quantized layers."
)


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or head_of(model) is None:
        raise RefusedError(
            f"A {type(model).__name__} cannot be exported. Pass a transformers model with its "
            "language head, quantized without tracing it."
        )
    if model.dtype not in DTYPES.values():
        raise RefusedError(f"The model is in {model.dtype}; cast it to one of {', '.join(DTYPES)}.")


def _untouched_scales(quant_module: QuantModule) -> list[bool]:
    """For each static scale, whether it still has the value that Brevitas starts from."""
    proxies = filter(is_enabled, quant_module.core.children())
    scalings = (module for proxy in proxies for module in proxy.modules())
    return [
        torch.equal(scaling.value, scaling.restrict_scaling_pre(torch.ones_like(scaling.value)))
        for scaling in scalings
        if isinstance(scaling, ParameterFromRuntimeStatsScaling)
        and scaling.counter > scaling.collect_stats_steps
    ]


def _never_reached(quant_model: QuantModel) -> Iterator[str]:
    """Calibration marks every scale as done. A true one can be 1 too, so more must agree."""
    for name, quant_module in quant_model.layers.items():
        owner = quant_model.model.get_submodule(quant_module.path.rpartition(".")[0])
        if (
            isinstance(owner, Expert)
            and not owner.was_calibrated
            and any(_untouched_scales(quant_module))
        ):
            yield name
    tower = {name: _untouched_scales(f) for name, f in quant_model.layers.items() if in_tower(name)}
    if all(map(all, tower.values())):
        yield from (name for name, scales in tower.items() if scales)


def check_layers(quant_model: QuantModel) -> None:
    if not quant_model.layers:
        raise RefusedError(
            "The model has no quantized linear layer. Either Brevitas has not quantized it, or its "
            "layers are not plain nn.Linear: call `brevitas_vllm.prepare` before quantizing."
        )
    if quant_model.architecture.only_tied and not is_tied(quant_model):
        raise RefusedError(
            f"lm_head: vLLM cannot load a head of its own for "
            f"{quant_model.model.config.model_type}. Leave the head and the embedding in float, "
            "and tied."
        )
    routers = router_names(quant_model.model)
    for name, quant_module in quant_model.layers.items():
        if f"{quant_module.path}.".startswith(routers):
            raise RefusedError(
                f"{name}: vLLM computes a router in float. Leave it so; `brevitas_vllm.prepare` "
                "hides it from Brevitas."
            )
        if expert_of(name) is None:
            continue
        activation = getattr(
            quant_model.model.get_submodule(quant_module.path.rpartition(".")[0]), "act_fn", None
        )
        samples = torch.linspace(-8, 8, 33)
        if activation and not torch.allclose(activation(samples), silu(samples)):
            raise RefusedError(
                f"{name}: its expert's activation is {type(activation).__name__}, and only experts "
                "with SiLU can be served."
            )
        if is_enabled(getattr(quant_module.core, "output_quant", None)):
            raise RefusedError(
                f"{name}: an expert's output quantizer needs the finished sum, but vLLM adds up "
                "the ranks only after all experts. Turn that quantizer off."
            )
    if missed := list(_never_reached(quant_model)):
        raise RefusedError(
            f"{missed[0]}: calibration never reached this layer ({len(missed)} in all), so its "
            "static scale would be made up. Calibrate on more varied data, or use dynamic scales."
        )


def _float_warning(quant_model: QuantModel, manifest: Manifest) -> Iterator[str]:
    """Embeddings and the head count as parameters, but are usually meant to stay in float."""
    model, layers = quant_model.model, map(manifest.layer, manifest.layers)
    ends: Iterator[Any] = (
        m for m in model.modules() if m is quant_model.head or isinstance(m, nn.Embedding)
    )
    usual = {tensor.data_ptr() for end in ends for tensor in end.parameters()}
    sizes, left = [], {}
    for name, tensor in float_tensors(quant_model):
        sizes.append(tensor.numel())
        if tensor.ndim > 1 and tensor.data_ptr() not in usual:
            left[name] = tensor.numel()
    for layer in layers:
        sizes.append(layer.out_features * layer.in_features)
        if layer.kind == "linear" and not layer.scheme.weight:
            left[f"{layer.name}.weight"] = sizes[-1]
    if (share := sum(left.values()) / sum(sizes)) >= _LARGE:
        largest = max(left, key=left.__getitem__)
        yield (
            f"Besides any embedding and head, {share:.0%} of the parameters are in float, such as "
            f"{largest}.{'' if in_tower(largest) else _PREPARE}"
        )


def caveats(quant_model: QuantModel, manifest: Manifest) -> Iterator[str]:
    yield from _float_warning(quant_model, manifest)
    if manifest.depends_on_batch:
        yield BATCH_WARNING
    if unrounded_frequencies(quant_model.model):
        yield _ROTARY
    if quant_model.architecture.caveat:
        yield quant_model.architecture.caveat
    latent = map(manifest.layer, filter(expands_latents, manifest.layers))
    if refusal := next(filter(None, map(mla_refusal, latent)), None):
        yield refusal
