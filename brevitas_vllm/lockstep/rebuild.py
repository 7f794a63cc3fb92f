"""A reference made from a checkpoint alone, with transformers and plain torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from ..checkpoint.files import read_json
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import DAMAGED
from ..checkpoint.witness import check_witnesses
from ..errors import RefusedError
from ..models.architectures import Architecture, architecture_of
from ..models.names import rename
from ..models.preparation import as_stored, replace_modules
from .reference import Reference, Site

# By the manifest's `origin`.
_DESCRIPTIONS = {
    None: "rebuilt from the checkpoint, and checked against Brevitas' witnesses",
    "converted": "rebuilt from a converted checkpoint, which has no witnesses: neither its "
    "arithmetic nor what `convert` assumed was checked against Brevitas",
}


def _without_storage(_: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


@contextmanager
def without_parameters() -> Iterator[None]:
    """Models built inside take no memory but for their buffers, which checkpoints do not store."""
    hook = nn.modules.module.register_module_parameter_registration_hook(_without_storage)
    with hook, torch.random.fork_rng(devices=[]):
        yield


def auto_class(config: Any) -> Any:
    sees_images = type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if sees_images else AutoModelForCausalLM


def weight_shape(module: Any) -> tuple[int, ...]:
    """Outputs and inputs."""
    return tuple(module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1])


def empty_model(folder: Path, architecture: Architecture, dtype: torch.dtype) -> Any:
    """The model that a folder's config.json describes, without its parameters."""
    try:
        if translate := architecture.rebuilt.config:
            config = AutoConfig.for_model(**translate(read_json(folder / "config.json")))
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            vars(config).pop("quantization_config", None)
        # A config can name a repository here, whose code transformers would fetch and run.
        config._attn_implementation = config._experts_implementation = None
        with without_parameters():
            model = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
    except RefusedError:
        raise
    except Exception as error:  # a config's values can fail anywhere in a model's constructor
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise RefusedError(
            f"transformers cannot build the model in config.json ({cause}). Restore the file that "
            "was saved with these weights, or upgrade transformers."
        ) from None
    return replace_modules(model, as_stored)


def in_model(model: Any, architecture: Architecture, name: str) -> dict[str, Tensor | None]:
    """The model's names for a layer or tensor of the checkpoint, each with its rows if not all."""
    own = rename(name, architecture.rebuilt.rules({})) or name
    parent, fused, suffix = own.partition(".qkv_proj")
    config = model.config.get_text_config()
    if not fused or not any(n == f"{parent}.q_proj" for n, _ in model.named_modules()):
        return {own: None}
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    parts = zip("qkv", architecture.qkv_rows(heads, config.num_key_value_heads, size), strict=True)
    return {f"{parent}.{part}_proj{suffix}": rows for part, rows in parts}


def _misfits(model: Any, checkpoint: Checkpoint, sites: dict[str, Site]) -> Iterator[str]:
    modules, rows = dict(model.named_modules()), dict.fromkeys(checkpoint.layers, 0)
    for name, site in sites.items():
        layer, module = checkpoint.layers[site.layer], modules.get(name)
        if not isinstance(
            module, nn.Embedding if layer.kind == "embedding" else nn.Linear | Conv1D
        ):
            yield f"the model has no {layer.kind} layer {name}"
        elif (layer.bias == "model") != (getattr(module, "bias", None) is not None):
            yield f"{name} has a bias in only one of them"
        elif weight_shape(module)[1] == layer.in_features:
            rows[site.layer] += weight_shape(module)[0]
    for name, layer in checkpoint.layers.items():
        if rows[name] != layer.out_features:
            yield f"{name} has another shape in the model"


def _load_floats(
    model: Any, checkpoint: Checkpoint, architecture: Architecture, read: Callable[[str], Tensor]
) -> Iterator[str]:
    needed = model.state_dict()
    tensors: dict[str, Tensor] = {}
    for name in checkpoint.float_names():
        tensor, parts = read(name), in_model(model, architecture, name)
        shapes = [needed[own].shape for own in parts if own in needed]
        if len(parts) > 1 and len(shapes) == len(parts):
            shapes = [torch.Size([sum(shape[0] for shape in shapes), *shapes[0][1:]])]
        if shapes != [tensor.shape]:
            yield f"{name} of shape {list(tensor.shape)} has no place in the model"
        tensors |= {own: tensor if rows is None else tensor[rows] for own, rows in parts.items()}
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()


def _missing(model: Any, sites: dict[str, Site]) -> Iterator[str]:
    for name, parameter in model.named_parameters():
        if parameter.is_meta and name.rpartition(".")[0] not in sites:
            yield f"{name} is missing"


def _fitted(
    checkpoint: Checkpoint, read: Callable[[str], Tensor], way_out: str
) -> tuple[Any, dict[str, Site]]:
    """The model with its float tensors, unless the checkpoint and its config.json differ."""
    architecture = architecture_of(checkpoint.manifest.model_type)
    model = empty_model(checkpoint.folder, architecture, checkpoint.dtype)
    sites = {
        own: Site(name, rows)
        for name in checkpoint.layers
        for own, rows in in_model(model, architecture, name).items()
    }
    problems = chain(
        _misfits(model, checkpoint, sites),
        _load_floats(model, checkpoint, architecture, read),
        _missing(model, sites),
    )
    if problem := next(problems, None):
        raise RefusedError(f"The tensors and the config disagree: {problem}. {way_out}")
    return model, sites


def check_fit(checkpoint: Checkpoint, way_out: str = DAMAGED) -> None:
    """Whether the tensors are those that config.json calls for. It keeps none of them."""

    def hollow(name: str) -> Tensor:
        return torch.zeros(()).expand(checkpoint.headers[name].shape)

    _fitted(checkpoint, hollow, way_out)


def rebuild(checkpoint: Checkpoint, way_out: str = DAMAGED) -> Reference:
    """Its arithmetic is first held to any codes that Brevitas left in the checkpoint."""
    check_witnesses(checkpoint)
    model, sites = _fitted(checkpoint, checkpoint.read_float, way_out)
    return Reference(
        _DESCRIPTIONS[checkpoint.manifest.origin],
        model,
        architecture_of(checkpoint.manifest.model_type),
        checkpoint.layers,
        sites,
        lambda name, device: checkpoint.load(name).to(device),
    )
