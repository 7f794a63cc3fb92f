"""What `export` refuses before it starts, and what it warns of when it is done."""

from collections.abc import Iterator
from typing import Any

import torch
from brevitas.core.scaling.standalone import ParameterFromRuntimeStatsScaling
from transformers import PreTrainedModel

from ...checkpoint.dtypes import DTYPES
from ...checkpoint.float_share import FloatShare
from ...checkpoint.schema import BATCH_WARNING, Manifest
from ...errors import RefusedError
from ...models.architectures import head_of
from ...models.experts import Expert
from ...models.names import in_tower
from ...refusals import REFUSALS
from ..checks import check_tying, serving_caveats
from .float_tensors import is_tied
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
_TOWER_ATTENTION = (
    "Brevitas' functional mode also quantizes the attention of a vision tower, which vLLM serves "
    "in float. So with images, the served model differs from the one in that mode."
)


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or head_of(model) is None:
        raise REFUSALS["no-language-model"].error(type(model).__name__)
    if model.dtype not in DTYPES.values():
        raise REFUSALS["dtype"].error(type(model).__name__, dtype=model.dtype)


def _untouched_scales(quant_module: QuantModule) -> list[bool]:
    """For each static scale, whether it still has the value that Brevitas starts from."""
    proxies = filter(is_enabled, quant_module.core.children())
    scalings = (module for proxy in proxies for module in proxy.modules())
    static = [
        (scaling, quant_module.offloaded.read(scaling.value, quant_module.path))
        for scaling in scalings
        if isinstance(scaling, ParameterFromRuntimeStatsScaling)
        and scaling.counter > scaling.collect_stats_steps
    ]
    return [torch.equal(x, each.restrict_scaling_pre(torch.ones_like(x))) for each, x in static]


def _never_reached(quant_model: QuantModel) -> Iterator[str]:
    """The layers with a static scale that no calibration data arrived at.

    Such a scale is still 1, but so can a calibrated one be. So an expert must also never have run,
    and in a vision tower every scale must be 1.
    """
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
    if not (quant_model.layers or quant_model.attention):
        raise RefusedError(
            "The model has no quantized linear layer. Either Brevitas has not quantized it, or its "
            "layers are not plain nn.Linear: call `brevitas_vllm.prepare` before quantizing."
        )
    check_tying(quant_model.model.config.model_type, "lm_head", is_tied(quant_model))
    if missed := list(_never_reached(quant_model)):
        raise REFUSALS["never-reached"].error(missed[0], count=len(missed))


def _float_warning(quant_model: QuantModel, floats: FloatShare) -> Iterator[str]:
    """Warns if much of the model is in float, other than the parts that usually are."""
    left = floats.unusual()
    if (share := floats.share(sum(tensor.size for tensor in left))) >= _LARGE:
        largest = max(left, key=lambda tensor: tensor.size).name
        seen = {
            quant_model.stored_name(f"{path}.weight")
            for path, module in quant_model.model.named_modules()
            if type(module) is torch.nn.Linear
        }
        yield (
            f"Besides any embedding, head and tower, {share:.0%} of the parameters are in float, "
            f"such as {largest}.{'' if largest in seen else _PREPARE}"
        )


def caveats(quant_model: QuantModel, manifest: Manifest, floats: FloatShare) -> Iterator[str]:
    yield from _float_warning(quant_model, floats)
    if manifest.depends_on_batch:
        yield BATCH_WARNING
    if any(x.is_shared for x in quant_model.attention.values()) and any(
        map(in_tower, quant_model.configured)
    ):
        yield _TOWER_ATTENTION
    if unrounded_frequencies(quant_model.model):
        yield _ROTARY
    layers = map(manifest.layer, manifest.layers)
    yield from serving_caveats(quant_model.model.config.model_type, layers)
