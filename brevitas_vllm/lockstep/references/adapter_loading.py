"""Has peft load an adapter into the model as transformers builds it, but without its weights."""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint.files import read_json
from ...errors import RefusedError
from ...models.architectures import head_of
from ...models.building import without_parameters
from ...models.experts import fused_layout, router_names
from ...refusals import REFUSALS
from ..recordings.requests import AdapterRequest
from .adapter import DEFAULT, Adapter, LayerAdapter, PeftExpertLayer, PeftLayer
from .reference import Reference

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_SAVE_AGAIN = "Save the adapter again with peft's `save_pretrained`."
# Any of these settings makes peft compute more than two factors, or change the model itself.
_VARIANTS = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "use_qalora"),
    *("alora_invocation_tokens", "layer_replication", "use_bdlora", "arrow_config", "kasa_config"),
)
# Other initializations, such as PiSSA, change the base weights whenever peft loads the adapter.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga"
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}


def check_folder(path: str | os.PathLike[str]) -> Path:
    """Refuses all that shows without the model. Returns the absolute path."""
    folder = Path(path).absolute()
    if not (folder / _CONFIG).is_file():
        raise RefusedError(
            f"There is no file {folder / _CONFIG}. An adapter is a folder of peft's."
        )
    settings = read_json(folder / _CONFIG, _SAVE_AGAIN)
    odd = [name for name in _VARIANTS if settings.get(name)]
    odd += [
        name for name, values in _ALLOWED.items() if settings.get(name, values[0]) not in values
    ]
    for name in odd:
        raise REFUSALS["adapter-variant"].error(str(folder), setting=f"{name}={settings[name]!r}")
    if not any((folder / name).is_file() for name in _WEIGHTS):
        raise RefusedError(f"There is no file {folder / _WEIGHTS[0]}. {_SAVE_AGAIN}")
    try:
        import peft  # noqa: F401
    except ImportError as error:
        raise RefusedError(
            f"An adapter is compared with peft, which cannot be imported ({error}). Install "
            "brevitas-vllm[lora]."
        ) from error
    return folder


def _weightless(model: Any) -> Any:
    """peft puts an adapter on its layer's device, so the weights are zeros that take no memory."""
    with without_parameters():
        empty = type(model)(copy.deepcopy(model.config))
    for module in empty.modules():
        for name, each in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(each.shape), False))
    return empty


def _with_adapter(model: Any, folder: Path) -> Any:
    from peft import LoraConfig, PeftModel

    def misfit(problem: str) -> RefusedError:
        return REFUSALS["adapter-misfit"].error(str(folder), problem=problem)

    try:
        # peft warns of what concerns only training or merging, such as tied weights.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            config = LoraConfig.from_pretrained(str(folder))
            # Some initializations would decompose the weights, and the file replaces their result.
            config.init_lora_weights, config.inference_mode = True, True
            adapted = PeftModel(model, config, DEFAULT)
            keys = adapted.load_adapter(
                str(folder), DEFAULT, torch_device="cpu", low_cpu_mem_usage=True
            )
    except MemoryError:
        raise
    except Exception as error:  # A bad value in either file can raise anything in peft.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise misfit(f"peft cannot load it ({cause})") from error
    for name in keys.unexpected_keys:
        raise misfit(f"peft has no place for {name}")
    for name in keys.missing_keys:
        raise misfit(f"it lacks {name}")
    for name, factor in adapted.named_parameters():
        if ".lora_" in name and not factor.isfinite().all():
            raise RefusedError(f"{folder}: {name} has values that are not finite. {_SAVE_AGAIN}")
    return adapted.eval().get_base_model()


def _expert_layers(path: str, wrapper: Any, fused: Any) -> Iterator[tuple[str, LayerAdapter]]:
    """peft adapts a fused tensor, of which the reference has a layer for each expert and part."""
    layout, name = fused_layout(fused), wrapper.parameter_name
    assert layout is not None
    left, right, scaling = wrapper.get_delta_factors(DEFAULT)
    lora_b, lora_a = (right.mT, left.mT) if layout.is_transposed else (left, right)
    for expert, (a, b) in enumerate(zip(lora_a.detach(), lora_b.detach(), strict=True)):
        parts = {name: b}
        if name == "gate_up_proj":
            parts = dict(zip(("gate_proj", "up_proj"), layout.split(b), strict=True))
        for part, rows in parts.items():
            yield f"{path}.{expert}.{part}", PeftExpertLayer(a, rows, scaling)


def _layer_adapters(path: str, module: Any) -> Iterator[tuple[str, LayerAdapter | None]]:
    """None stands for an adapter on anything but a linear layer, an embedding or experts."""
    from peft.tuners import lora

    if isinstance(module, lora.Linear | lora.Embedding):
        yield path, PeftLayer(module)
    elif isinstance(module, lora.ParamWrapper) and fused_layout(fused := module.get_base_layer()):
        yield from _expert_layers(path, module, fused)
    else:
        yield path, None


def _check_base_weight(folder: Path, reference: Reference, path: str, saved: Tensor) -> None:
    """peft saves the embedding and the head along with their adapters, and loads them again.

    The base of a quantized layer is the checkpoint's by definition, so only a float one can differ.
    """
    if saved.stride() == (0,) * saved.ndim or (reference.quantized and path in reference.modules):
        return
    own = reference.values_of(f"{path}.weight", reference.model.get_submodule(path).weight)
    if not (torch.equal(saved.to(own.dtype), own) or torch.equal(saved, own.to(saved.dtype))):
        raise REFUSALS["adapter-base-weight"].error(str(folder), name=f"{path}.weight")


def _load(folder: Path, number: int, reference: Reference) -> Adapter:
    from peft.tuners.lora import LoraLayer

    model = _with_adapter(_weightless(reference.model), folder)
    paths, routers = dict(reference.model.named_modules()), router_names(reference.model)
    # The engine has one layer for these modules, and peft has an adapter for each.
    parts = {path for path, ref in reference.modules.items() if ref.out_indices is not None}
    layers: dict[str, LayerAdapter] = {}
    rank, on_vocabulary = 0, False
    head: Any = head_of(model)
    for outer, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        # peft wraps a module once for each of its tensors that has an adapter.
        for path, layer in _layer_adapters(outer.replace(".base_layer", ""), module):
            if not layer or path not in paths or path in parts or f"{path}.".startswith(routers):
                raise REFUSALS["adapter-target"].error(str(folder), name=path)
            layers[path] = layer
        rank = max(rank, module.r[DEFAULT])
        base: Any = module.get_base_layer()
        if isinstance(base, nn.Embedding) or module is head:
            on_vocabulary = True
            _check_base_weight(folder, reference, outer, base.weight)
    request = AdapterRequest(number, str(folder), _has_fused_experts(folder))
    return Adapter(request, layers, rank, on_vocabulary)


def _has_fused_experts(folder: Path) -> bool:
    """peft reads both layouts of a file into one, but vLLM must be told which it is."""
    from peft import load_peft_weights

    return any(".experts.lora_A." in name for name in load_peft_weights(str(folder), "cpu"))


def with_adapters(reference: Reference, folders: Sequence[Path]) -> Reference:
    """`folders` come from `check_folder`."""
    if not folders:
        return reference
    adapters = [_load(folder, number, reference) for number, folder in enumerate(folders, 1)]
    description = f"{reference.description}. Adapters are computed by peft {version('peft')}"
    return replace(reference, adapters=adapters, description=description)
