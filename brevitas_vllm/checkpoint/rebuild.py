"""Rebuilds the transformers model of a checkpoint, and checks that the tensors fit its config."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from ..errors import RefusedError
from ..models.architectures import Architecture, architecture_of
from ..models.attention import attention_modules
from ..models.building import (
    weight_shape,
    weightless_model,
)
from ..models.names import block_of, rename
from ..models.preparation import as_stored, replace_modules
from .files import read_json
from .reader import Checkpoint
from .schema import DAMAGED


@dataclass(frozen=True)
class LayerRef:
    """The layer of the checkpoint that a module of a transformers model stands for."""

    name: str
    # Set if the module has only some of the layer's outputs, as `q_proj` has of a `qkv_proj`.
    out_indices: Tensor | None = None


@contextmanager
def _transformers_reading_config() -> Iterator[None]:
    """Only for calls into transformers, where a bad value can raise anything in a constructor."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise RefusedError(
            f"transformers cannot build the model in config.json ({cause}). Restore the file that "
            "was saved with these weights, or upgrade transformers."
        ) from error


def _path_of(model: nn.Module, architecture: Architecture, name: str) -> str:
    """A checkpoint from before its type had a layout has the model's own names."""
    try:
        attrgetter(name)(model)
    except AttributeError:
        return rename(name, architecture.rebuilt.rules({})) or name
    return name


def empty_model(
    folder: Path, architecture: Architecture, dtype: torch.dtype, stored: Iterable[str] = ()
) -> Any:
    """The model that a folder's config.json describes, without its parameters.

    Its experts stay fused where the names of the `stored` tensors show that they are.
    """
    translated = architecture.rebuilt.translate(read_json(folder / "config.json"))
    with _transformers_reading_config():
        if architecture.rebuilt.config:
            config = AutoConfig.for_model(**translated)
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    with _transformers_reading_config():
        model = weightless_model(config, dtype=dtype)
    names = {_path_of(model, architecture, name) for name in stored}
    fused = {id(x) for name, x in model.named_parameters() if x.ndim == 3 and name in names}
    return replace_modules(
        model,
        lambda each: as_stored(each) if fused.isdisjoint(map(id, each.parameters())) else None,
    )


def names_in_model(model: Any, architecture: Architecture, name: str) -> dict[str, Tensor | None]:
    """What the model calls a layer or tensor of the checkpoint.

    A fused `qkv_proj` may be three modules there. Each name then comes with the rows that it has.
    """
    path = _path_of(model, architecture, name)
    parent, fused, suffix = path.partition(".qkv_proj")
    config = model.config.get_text_config()
    if not fused or not any(n == f"{parent}.q_proj" for n, _ in model.named_modules()):
        return {path: None}
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rows = architecture.qkv_rows(heads, config.num_key_value_heads, head_size)
    return {f"{parent}.{part}_proj{suffix}": r for part, r in zip("qkv", rows, strict=True)}


def attention_path(model: Any, name: str, way_out: str) -> str:
    """The model's attention module for a quantized one of the checkpoint. A block has only one."""
    paths = [
        path for path in attention_modules(model) if block_of(f"{path}.") == block_of(f"{name}.")
    ]
    if len(paths) != 1:
        problem = f"the model has {len(paths)} attention layers in the place of {name}"
        raise RefusedError(f"The tensors and the config disagree: {problem}. {way_out}")
    return paths[0]


def _layer_problems(model: Any, checkpoint: Checkpoint, refs: dict[str, LayerRef]) -> Iterator[str]:
    modules, out_features = dict(model.named_modules()), dict.fromkeys(checkpoint.layers, 0)
    for path, ref in refs.items():
        layer, module = checkpoint.layers[ref.name], modules.get(path)
        if not isinstance(
            module, nn.Embedding if layer.kind == "embedding" else nn.Linear | Conv1D
        ):
            yield f"the model has no {layer.kind} layer {path}"
        elif (layer.bias == "model") != (getattr(module, "bias", None) is not None):
            yield f"{path} has a bias in only one of them"
        elif weight_shape(module)[1] == layer.in_features:
            out_features[ref.name] += weight_shape(module)[0]
    for name, layer in checkpoint.layers.items():
        if out_features[name] != layer.out_features:
            yield f"{name} has another shape in the model"


def _load_float_tensors(
    model: Any, checkpoint: Checkpoint, architecture: Architecture, read: Callable[[str], Tensor]
) -> Iterator[str]:
    """Yields a problem for each tensor that does not fit, and loads them all at the end."""
    needed = model.state_dict()
    tensors: dict[str, Tensor] = {}
    for name in checkpoint.float_names():
        tensor, parts = read(name), names_in_model(model, architecture, name)
        shapes = [needed[path].shape for path in parts if path in needed]
        if len(parts) > 1 and len(shapes) == len(parts):
            shapes = [torch.Size([sum(shape[0] for shape in shapes), *shapes[0][1:]])]
        if shapes != [tensor.shape]:
            yield f"{name} of shape {list(tensor.shape)} has no place in the model"
        tensors |= {path: tensor if rows is None else tensor[rows] for path, rows in parts.items()}
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()


def _missing_tensors(model: Any, refs: dict[str, LayerRef]) -> Iterator[str]:
    for name, parameter in model.named_parameters():
        if parameter.is_meta and name.rpartition(".")[0] not in refs:
            yield f"{name} is missing"


def rebuild_model(
    checkpoint: Checkpoint,
    read: Callable[[str], Tensor],
    way_out: str = DAMAGED,
    dtype: torch.dtype | None = None,
) -> tuple[Any, dict[str, LayerRef]]:
    """The model with its float tensors, and the paths of its quantized layers, which stay empty."""
    architecture = architecture_of(checkpoint.manifest.model_type)
    model = empty_model(
        checkpoint.config_folder, architecture, dtype or checkpoint.dtype, checkpoint.headers
    )
    refs = {
        path: LayerRef(name, rows)
        for name in checkpoint.layers
        for path, rows in names_in_model(model, architecture, name).items()
    }
    problems = chain(
        _layer_problems(model, checkpoint, refs),
        _load_float_tensors(model, checkpoint, architecture, read),
        _missing_tensors(model, refs),
    )
    if problem := next(problems, None):
        raise RefusedError(f"The tensors and the config disagree: {problem}. {way_out}")
    return model, refs


def check_fit(checkpoint: Checkpoint, way_out: str = DAMAGED) -> None:
    """Check that the tensors are those that config.json calls for, without reading any."""

    def shape_only(name: str) -> Tensor:
        return torch.zeros(()).expand(checkpoint.headers[name].shape)

    rebuild_model(checkpoint, shape_only, way_out)
