"""Puts one layer together: its wrappers, quantizers and bias."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...checkpoint.dtypes import dtype_of
from ...checkpoint.schema import Bias, Layer
from ...errors import RefusedError
from ...models.building import weight_shape
from ...numerics.specs import Multiplier, Scheme
from ...refusals import REFUSALS
from .activations import convert_activation
from .brevitas_export import BrevitasExport, layer_name
from .context import DAMAGED, ConvertContext
from .dtypes import cast
from .records import QuantizerRecord
from .weights import ConvertedWeight, convert_bias, convert_weight, quantize_like

_FACTORS = {"low_rank_down": "correction.l1.weight", "low_rank_up": "correction.l2.weight"}


def layer_shape(source: BrevitasExport, name: str) -> tuple[int, int]:
    modules = source.modules(name)
    if not modules or not all(isinstance(module, nn.Linear | Conv1D) for module in modules):
        raise RefusedError(f"{name}: the model in config.json has no such linear layer. {DAMAGED}")
    shapes = [weight_shape(module) for module in modules]
    return sum(rows for rows, _ in shapes), shapes[0][1]


def _take(source: BrevitasExport, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = source.take(name)
    if tensor.shape != shape:
        raise RefusedError(
            f"{name} has shape {list(tensor.shape)}, but the model in config.json needs "
            f"{list(shape)}. {DAMAGED}"
        )
    return tensor.to(dtype)


def _wrappers(
    source: BrevitasExport, path: str, rows: int, columns: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors of SmoothQuant's and SVDQuant's modules around the layer at `path`."""
    tensors: dict[str, Tensor] = {}
    wrapper = layer_name(path)
    while wrapper != path:
        if "low_rank_down" in tensors:
            raise REFUSALS["outer-branch"].error(layer_name(path))
        if f"{wrapper}.had_mat" in source.left:
            raise REFUSALS["unrecorded-rotation"].error(wrapper)
        names = {key: f"{wrapper}.{suffix}" for key, suffix in _FACTORS.items()}
        if any(name in source.left for name in names.values()):
            rank = max(1, len(torch.atleast_1d(source.peek(names["low_rank_down"]))))
            shapes = {"low_rank_down": (rank, columns), "low_rank_up": (rows, rank)}
            tensors |= {key: _take(source, names[key], shapes[key], dtype) for key in names}
        else:
            factors = _take(source, f"{wrapper}.scale.weight", (columns,), dtype)
            tensors[f"transform_{len(tensors)}"] = factors
        wrapper += ".layer"
    return tensors


def _product_scale(
    quantizers: Mapping[str, QuantizerRecord],
    weight: ConvertedWeight | None,
    tensors: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor] | None:
    if weight is None or "input_scale" not in tensors:
        return None
    written = quantizers["input"].values["scale"] * quantizers["weight"].values["scale"]
    return written.flatten(), (tensors["input_scale"] * weight.scale.squeeze()).flatten()


def _served(
    layer: Layer, tensors: Mapping[str, Tensor], context: ConvertContext
) -> dict[str, Tensor]:
    return {
        key: cast(f"{layer.name}.{key}", tensors[key], dtype_of(layer, key, context.dtypes.served))
        for key in chain(layer.row_shapes(), layer.extra_shapes())
    }


def convert_layer(
    source: BrevitasExport,
    path: str,
    quantizers: Mapping[str, QuantizerRecord],
    context: ConvertContext,
) -> tuple[Layer, dict[str, Tensor]]:
    """`path` is that of the innermost module. The tensors are named by their suffixes."""
    name, dtype = layer_name(path), context.dtypes.evaluated
    rows, columns = layer_shape(source, name)
    tensors = _wrappers(source, path, rows, columns, dtype)
    transforms = tuple(Multiplier() for key in tensors if key.startswith("transform_"))
    low_rank = len(tensors["low_rank_down"]) if "low_rank_down" in tensors else None
    values, weight = _take(source, f"{path}.weight", (rows, columns), dtype), None
    if "weight" in quantizers:
        weight = convert_weight(quantizers["weight"], values, context)
        source.left.pop(f"{path}.weight_orig", None)  # GPTQ's copy, which no forward pass reads
    tensors |= weight.tensors if weight else {"weight": values}
    specs = {}
    for side in (side for side in ("input", "output") if side in quantizers):
        shown = weight.scale_rounding if weight else None
        specs[side], static = convert_activation(quantizers[side], shown, context)
        tensors |= static
    bias: Bias | None = None
    if source.has_bias(name) or f"{path}.bias" in source.left:
        bias = "model" if source.has_bias(name) else "added"
        values = _take(source, f"{path}.bias", (rows,), dtype)
        if bias == "added":
            context.note(name, "Assumed a bias that config.json lacks comes from bias correction")
        if "bias" in quantizers:
            product = _product_scale(quantizers, weight, tensors)
            values = convert_bias(quantizers["bias"], values, product).to(dtype)
        tensors |= {"bias": values} if bias == "model" else {"added_bias": values[:, None]}
    if low_rank and "output" in specs:
        raise REFUSALS["output-and-branch"].error(name)
    spec = weight.spec if weight else None
    scheme = Scheme(spec, specs.get("input"), specs.get("output"), transforms, low_rank)
    layer = Layer(name, scheme, rows, columns, bias, "head" if name == source.head else "linear")
    return layer, _served(layer, tensors, context)


def convert_embedding(
    source: BrevitasExport, like: tuple[QuantizerRecord, Tensor], context: ConvertContext
) -> tuple[Layer, dict[str, Tensor]]:
    """`like` is a linear layer's weight quantizer, with its weight."""
    name, dtype = source.embedding_name.removesuffix(".weight"), context.dtypes.evaluated
    shape = weight_shape(source.modules(name)[0])
    quantizer, values = like[0], _take(source, source.embedding_name, shape, dtype)
    model = convert_weight(quantizer, like[1].to(dtype), context)
    weight = quantize_like(model, quantizer, values, context)
    layer = Layer(name, Scheme(weight.spec), len(values), values.shape[1], kind="embedding")
    return layer, _served(layer, weight.tensors, context)
