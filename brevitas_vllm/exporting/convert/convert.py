"""`brevitas-vllm convert`: a whole export to a checkpoint, a layer at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...checkpoint.dtypes import dtype_name
from ...checkpoint.files import QUANTIZERS, weight_files
from ...checkpoint.reader import Checkpoint
from ...checkpoint.rebuild import check_fit, empty_model
from ...checkpoint.schema import Layer, make_manifest
from ...checkpoint.writer import (
    SHARD_BYTES,
    add_generation_keys,
    write_config,
    write_extras,
    write_weights,
)
from ...departures import DEPARTURES
from ...errors import RefusedError
from ...models.configs import Config
from ...models.departures import for_vllm, open_departures
from ...refusals import REFUSALS
from ...utils.progress import progress_bar
from ..checks import LayerChecker, check_tying, serving_caveats
from ..tokenization import tokenizer_caveats
from .brevitas_export import BrevitasExport, layer_name
from .calibration import check_experts_were_calibrated
from .context import DAMAGED, ConvertContext, Dtypes
from .dtypes import cast, choose_dtypes, holds
from .files import add_companions, check_folder, checked_companions
from .layers import convert_embedding, convert_layer, layer_shape
from .options import ConvertOptions
from .records import QuantizerRecord, read_quantizers
from .stream import read_modules

# A shard stays in memory until it is written, so each is kept to a small part of the export.
_SHARDS, _SMALLEST_SHARD = 32, 16 << 20


def _is_linear(source: BrevitasExport, name: str) -> bool:
    return any(isinstance(module, nn.Linear | Conv1D) for module in source.modules(name))


def _layers(source: BrevitasExport, file: Path) -> Iterator[tuple[str, dict[str, QuantizerRecord]]]:
    """The quantized layers, then the float ones that have gained a wrapper or a bias."""
    quantized = False
    for live, entry in read_modules(file):
        quantizers = read_quantizers(layer_name(live), entry)
        if quantizers and (path := source.stored_name(live)):
            quantized = True
            yield path, quantizers
    if not quantized:
        raise RefusedError(f"{file} has no quantized layer. Serve the float model as it is.")
    for name in list(source.left):
        path, _, suffix = name.rpartition(".")
        if name not in source.left or not _is_linear(source, layer_name(path)):
            continue
        if path != layer_name(path):
            yield path, {}
        elif suffix == "bias" and not source.has_bias(path):
            # Bias correction gives every linear layer a bias, and leaves it at zero in float ones.
            bias, (rows, _) = source.peek(name), layer_shape(source, path)
            if bias.any() or bias.shape != (rows,):
                yield path, {}
            else:
                del source.left[name]


def _converted(
    source: BrevitasExport, file: Path, context: ConvertContext
) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
    """The export has no record of an embedding's quantizer, so it gets the first layer's."""
    waiting = context.options.quantized_embedding
    for path, quantizers in progress_bar(_layers(source, file), "Converting", "layer"):
        if waiting and "weight" in quantizers and source.embedding_name:
            like = quantizers["weight"], source.peek(f"{path}.weight")
            yield convert_embedding(source, like, context)
            context.use("quantized_embedding")
            waiting = False
        yield convert_layer(source, path, quantizers, context)


def _settle_tying(source: BrevitasExport, layers: list[Layer]) -> bool:
    kinds = {layer.kind for layer in layers}
    tied = kinds == {"linear"} and source.head_is_embedding()
    check_tying(source.model_type, str(source.head), tied)
    if tied:
        source.left.pop(f"{source.head}.weight", None)
    elif "head" not in kinds:
        source.untie()
    return tied


def _floats(
    source: BrevitasExport, layers: list[Layer], context: ConvertContext
) -> Iterator[tuple[str, Tensor]]:
    def is_conv1d(name: str) -> bool:
        return any(isinstance(module, Conv1D) for module in source.modules(name))

    # Brevitas can have quantized a Conv1D only if `prepare` had transposed them all.
    prepared = any(is_conv1d(layer.name) for layer in layers)
    for name in list(source.left):
        (owner, _, suffix), tensor = name.rpartition("."), source.take(name)
        if suffix == "weight" and owner != source.head and _is_linear(source, owner):
            context.note(owner, f"Left in float, as {QUANTIZERS} has no quantizer for it")
            tensor = tensor.t() if prepared and is_conv1d(owner) else tensor
        wide = source.may_stay_wide(name) and not holds(context.dtypes.served, tensor)
        yield name, tensor if wide else cast(name, tensor, context.dtypes.served)


def _configured(config: Config, dtype: torch.dtype, tied: bool) -> Config:
    """Set the dtype and the tying, also in the sub-configs that repeat them."""
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            config[key] = part | ({"dtype": dtype_name(dtype)} if "dtype" in part else {})
            config[key] |= {"tie_word_embeddings": tied} if key == "text_config" else {}
    return config | {"dtype": dtype_name(dtype), "tie_word_embeddings": tied}


def _check_departures(source: BrevitasExport, scratch: Path, evaluated: torch.dtype) -> None:
    """One departure depends on the parameters' dtype, so this takes the one that Brevitas had."""
    model = empty_model(scratch, source.architecture, evaluated).to(evaluated)
    if names := open_departures(model):
        raise REFUSALS["converted-departure"].error(
            source.model_type, what=DEPARTURES[names[0]].what
        )


def _caveats(
    source: BrevitasExport, layers: list[Layer], copied: Collection[str], dtypes: Dtypes
) -> Iterator[str]:
    is_rotary = any(name.endswith("inv_freq") for name, _ in source.model.named_buffers())
    if is_rotary and dtypes.served != torch.float32:
        yield (
            "Brevitas' entry point rounds a 16-bit model's rotary frequencies. vLLM keeps them in "
            "float32, as the model was trained, so it differs at long positions."
        )
    if all(layer.kind != "embedding" for layer in layers):
        yield "Assumed a float embedding; if not, pass --quantized-embedding."
    yield from tokenizer_caveats(copied)
    yield from serving_caveats(source.model_type, layers)


@torch.no_grad()
def convert(source: Path, target: Path, options: ConvertOptions) -> list[str]:
    """Write Brevitas' vLLM export in `source` to the empty folder `target`, in format 1.

    Returns the lines that say what was assumed, and where the result is not exact.
    """
    check_folder(source)
    export = BrevitasExport(source, target)
    copied = checked_companions(source, export.config)
    dtypes, lines = choose_dtypes(export, options.dtype)
    _check_departures(export, target, dtypes.evaluated)
    context, checker = ConvertContext(options, dtypes), LayerChecker(export.model)
    layers: list[Layer] = []
    extras: dict[str, Tensor] = {}

    def weights() -> Iterator[tuple[str, Tensor]]:
        for layer, tensors in _converted(export, source / QUANTIZERS, context):
            checker.check(layer, export.paths(layer.name)[0])
            layers.append(layer)
            # These are copied, because a tensor that was read keeps its whole file mapped.
            extras.update({f"{layer.name}.{k}": tensors[k].clone() for k in layer.extra_shapes()})
            yield from ((f"{layer.name}.{key}", tensors[key]) for key in layer.row_shapes())
        check_experts_were_calibrated(layers, extras, context)
        export.is_tied = _settle_tying(export, layers)
        yield from _floats(export, layers, context)

    size = sum(file.stat().st_size for file in weight_files(source))
    shard_bytes = min(SHARD_BYTES, max(_SMALLEST_SHARD, size // _SHARDS))
    write_extras(extras, target, write_weights(weights(), target, shard_bytes))
    manifest = make_manifest(layers, dtype_name(dtypes.served), export.model_type)
    quantization = manifest.model_copy(update={"origin": "converted"}).to_json()
    config = _configured(for_vllm(export.config), dtypes.served, export.is_tied)
    write_config(config | {"quantization_config": quantization}, target)
    add_companions(copied, source, target)
    add_generation_keys(export.model.config, export.architecture.generation_keys, target)
    checkpoint = Checkpoint(target, being_written=True)
    check_fit(checkpoint, DAMAGED)
    checkpoint.check_digests()
    checkpoint.write_records()
    return [*lines, *context.lines(), *_caveats(export, layers, copied, dtypes)]
