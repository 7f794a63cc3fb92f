"""`brevitas-vllm quantize --config`: a recipe for Brevitas' LLM entry point, run by that."""

import argparse
import inspect
import json
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from brevitas_examples.common.generative.quantize import generate_quantizers
from brevitas_examples.common.parse_utils import parse_args
from brevitas_examples.llm import main as pipeline
from brevitas_examples.llm.llm_args import create_args_parser, validate
from brevitas_examples.llm.llm_quant import data_utils
from brevitas_examples.llm.llm_quant.data import load_raw_dataset
from datasets import Dataset

from ..checkpoint.provenance import RecordedCalibration
from ..errors import RefusedError
from ..models.names import in_tower
from ..refusals import REFUSALS
from ..utils.corpus import Corpus
from ..utils.patching import replaced_attributes
from ..utils.secrets import without_secrets
from .attention import use_sdpa
from .pipeline_repairs import cast_only_new_tensors, rounding_unreached_layers
from .recipe_file import read_settings
from .windows import digest

# These settings only evaluate or export the quantized model, so they are turned off.
_NOT_RUN: dict[str, Any] = {"eval": False, "few_shot_eval": None, "export_target": None}
# Each of these would fail only after hours of calibration.
_HOPELESS: list[tuple[Callable[[Any], bool], str]] = [
    (
        lambda recipe: recipe.quant_sdpa and recipe.input_bit_width is None,
        "quant_sdpa has no effect without input_bit_width, since Brevitas derives attention's "
        "quantizers from those of the inputs. Set it, or remove quant_sdpa.",
    ),
    (
        # Brevitas gives values the keys' quantizer, whose dynamic scales then run along the tokens.
        lambda recipe: (
            recipe.quant_sdpa and (recipe.attn_scale_type or recipe.input_scale_type) == "dynamic"
        ),
        REFUSALS["later-tokens"].message("its dynamic v_quant"),
    ),
    (
        lambda recipe: recipe.learned_round and not recipe.gpxq_block_name,
        "learned_round needs the name of the decoder blocks. Add `gpxq_block_name: model.layers`, "
        "or what your model calls them.",
    ),
    (
        lambda recipe: (
            recipe.gpxq_block_name
            and (recipe.gptq or recipe.gpfq or recipe.qronos)
            and not torch.cuda.is_available()
        ),
        "Brevitas needs CUDA to combine learned_round with gptq, gpfq or qronos. Turn one off.",
    ),
    (
        pipeline.fx_required,
        "it makes Brevitas trace the model, and a traced model cannot be exported. Use "
        "`rotation: fused_no_fx` and `act_equalization: layerwise`, and remove "
        "weight_equalization, ln_affine_merge and convert_layernorm_to_rmsnorm.",
    ),
]


def _check_quantizers(path: Path, recipe: argparse.Namespace) -> None:
    """Brevitas looks its quantizers up late, after any rotations, and fails with a bare key."""
    known = inspect.signature(generate_quantizers).parameters
    try:
        generate_quantizers(**{key: value for key, value in vars(recipe).items() if key in known})
    except KeyError as error:
        raise RefusedError(
            f"{path}: Brevitas has no quantizer that combines {error} with the other settings."
        ) from None


def read_recipe(path: Path, model: str) -> tuple[argparse.Namespace, list[str]]:
    """The arguments for Brevitas' entry point, and those for its trainer."""
    parser = create_args_parser()
    # A mistyped key would otherwise set whichever option begins with it.
    parser.allow_abbrev = False
    settings = read_settings(path, parser)
    if ignored := [key for key in _NOT_RUN if settings.get(key)]:
        why = "`quantize` runs neither Brevitas' evaluation nor its export"
        print(f"Ignoring {', '.join(ignored)} in {path}: {why}.", file=sys.stderr)
    uses_blocks = torch.cuda.is_available() or settings.get("learned_round")
    if not uses_blocks and settings.pop("gpxq_block_name", None):
        why = "Brevitas needs CUDA to work block by block, so it runs the whole model each time"
        print(f"Ignoring gpxq_block_name in {path}: {why}.", file=sys.stderr)
    recipe, for_trainer = parse_args(parser, [], settings | _NOT_RUN | {"model": model})
    # This kind of rotation always replaces them. Some published recipes leave the flag off, and
    # Brevitas would reject those.
    recipe.replace_rmsnorm |= recipe.rotation == "fused_no_fx"
    # Both give each layer a module of its own, but a traced model could not be exported.
    recipe.quant_sdpa = "eager" if recipe.quant_sdpa == "fx" else recipe.quant_sdpa
    for applies, cause in _HOPELESS:
        if applies(recipe):
            raise RefusedError(f"{path}: {cause}")
    try:
        validate(recipe, for_trainer)
    except AssertionError as error:
        # Some of its assertions have no message.
        cause = str(error) or f"it fails `{traceback.extract_tb(error.__traceback__)[-1].line}`."
        raise RefusedError(f"{path}: Brevitas rejects this recipe: {cause}") from None
    _check_quantizers(path, recipe)
    return recipe, for_trainer


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_paths(key): _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return "[path]" if isinstance(value, str) and "/" in value else value


def recorded_settings(
    path: Path, recipe: argparse.Namespace, *, has_own_text: bool
) -> dict[str, Any]:
    """What ran otherwise than by Brevitas' defaults, as JSON without secrets and paths."""
    parser = create_args_parser()
    defaults = {action.dest: action.default for action in parser._actions}
    own = {key: x for key, x in vars(recipe).items() if key in defaults and x != defaults[key]}
    for_trainer = {key: x for key, x in read_settings(path, parser).items() if key not in defaults}
    left_out = "model", *_NOT_RUN, *["dataset"] * has_own_text
    settings = {key: x for key, x in (own | for_trainer).items() if key not in left_out}
    plain = json.loads(json.dumps(settings, default=str, skipkeys=True))
    return dict(sorted(without_secrets(_without_paths(plain)).items()))


def own_text(
    corpus: Corpus, recipe: argparse.Namespace, tokenizer: Any
) -> tuple[str, RecordedCalibration]:
    """The text that Brevitas draws its windows from, and the record of it."""
    ample = max(recipe.nsamples, 2) * recipe.seqlen
    text = corpus.text(tokenizer, ample, "train")
    ids = tokenizer(text, verbose=False)["input_ids"]
    tokens = len(ids)
    windows = f"{recipe.nsamples} windows (nsamples) of {recipe.seqlen} tokens (seqlen)"
    if tokens <= recipe.seqlen:
        raise RefusedError(
            f"{corpus.name} has {tokens} tokens, but the recipe's seqlen needs more than "
            f"{recipe.seqlen}, and {ample} to fill its {windows}. Give more text, or lower seqlen."
        )
    if tokens < recipe.nsamples * recipe.seqlen:
        warnings.warn(
            f"{corpus.name} has {tokens} tokens, so calibration sees the same ones again and "
            f"again. The recipe's {windows} take {ample}.",
            stacklevel=1,
        )
    return text, RecordedCalibration(sha256=digest([ids]), tokens=tokens)


def _own_data(text: str, recipe: argparse.Namespace) -> Callable[..., Any]:
    """Brevitas knows only four data sets. It samples this text as it would WikiText."""
    recipe.dataset = "wikitext2"
    return lambda **_: Dataset.from_dict({"text": [text]})


def _named_data(dataset_name: str, **arguments: Any) -> Any:
    try:
        return load_raw_dataset(dataset_name, **arguments)
    except Exception as error:  # the hub's, or the network's
        raise RefusedError(
            f"Cannot load the recipe's data set, {dataset_name} ({error}). Give a text of your own "
            "with --calibration."
        ) from None


def run_recipe(
    recipe: argparse.Namespace,
    for_trainer: list[str],
    text: str | None,
    load: Callable[[Any], Any],
    tokenizer: Any,
    kept: Sequence[str] = (),
) -> Any:
    """The model as Brevitas' own pipeline leaves it. `load` takes a dtype.

    The layers `kept` stay in float. That list is read only after `load`, which may fill it.
    """
    quantize = pipeline.layerwise_quantize
    own_buffers: set[str] = set()

    def but_for_float_layers(model: Any, name_blacklist: list[str], **arguments: Any) -> Any:
        tower = [name for name, _ in model.named_modules() if in_tower(name)]
        model = quantize(model=model, name_blacklist=[*name_blacklist, *tower, *kept], **arguments)
        cast_only_new_tensors(model, own_buffers)
        return model

    def from_pretrained(_: str, dtype: Any, attn_implementation: str | None = None) -> Any:
        model = load(dtype)
        own_buffers.update(name for name, _ in model.named_buffers(remove_duplicate=False))
        if attn_implementation:
            use_sdpa(model)
        return model

    # The pipeline loads its own model, and has no other place at which to prepare it.
    ours = replaced_attributes(
        pipeline,
        AutoModelForCausalLM=SimpleNamespace(from_pretrained=from_pretrained),
        AutoTokenizer=SimpleNamespace(from_pretrained=lambda _: tokenizer),
        layerwise_quantize=but_for_float_layers,
    )
    data = _named_data if text is None else _own_data(text, recipe)
    with (
        ours,
        replaced_attributes(data_utils, load_raw_dataset=data),
        # Brevitas tokenizes the whole text before it cuts windows, and transformers would warn that
        # the model cannot take that many tokens.
        replaced_attributes(tokenizer, model_max_length=sys.maxsize),
        rounding_unreached_layers(),
    ):
        try:
            return pipeline.quantize_llm(recipe, for_trainer)[1]
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [
                frame for frame in frames if re.search(r"/brevitas(_examples)?/", frame.filename)
            ][-1]
            raise RefusedError(
                f"Brevitas cannot apply this recipe to this model. It fails in {last.name} "
                f"({Path(last.filename).name}:{last.lineno}): {error}. Change the settings of "
                "that step; some need a group size that divides every layer's inputs."
            ) from error
