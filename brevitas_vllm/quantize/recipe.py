"""`brevitas-vllm quantize --config`: a recipe for Brevitas' LLM entry point, run by that."""

import argparse
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import yaml
from brevitas_examples.common.generative.quantize import generate_quantizers
from brevitas_examples.common.parse_utils import parse_args
from brevitas_examples.llm import main as pipeline
from brevitas_examples.llm.llm_args import create_args_parser, validate
from brevitas_examples.llm.llm_quant import data_utils
from brevitas_examples.llm.llm_quant.data import load_raw_dataset
from datasets import Dataset

from ..errors import RefusedError
from ..models.names import in_tower
from ..refusals import REFUSALS
from ..utils.patching import replaced_attributes
from .attention import use_sdpa
from .corpus import Corpus, read_text

# These settings only evaluate or export the quantized model, so they are turned off.
_NOT_RUN: dict[str, Any] = {"eval": False, "few_shot_eval": None, "export_target": None}
# Brevitas' published recipes still use a name that its entry point has dropped.
_RENAMED = {("learned_round", "linear_round"): "identity"}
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


def _checked(action: argparse.Action, value: Any) -> Any:
    """argparse checks none of the defaults, which is what a recipe's values become."""
    takes_list = action.nargs in ("*", "+")
    if isinstance(value, list) and (not takes_list or any(isinstance(v, list) for v in value)):
        if len(value) != 1:
            raise ValueError(f"a sweep over {len(value)} values. Choose one")
        value = value[0]
    if value is None:
        return None
    if takes_list:
        return value if isinstance(value, list) else [value]
    if action.nargs == 0 and not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false")
    if callable(action.type):
        value = action.type(str(value))
    value = _RENAMED.get((action.dest, str(value)), value)
    if action.choices and value not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(map(str, action.choices))}")
    return value


def _settings(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise RefusedError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise RefusedError(f"{path} holds no settings. It needs lines like `weight_bit_width: 4`.")
    actions = {action.dest: action for action in parser._actions}
    for key, value in settings.items():
        try:
            # Any other key is for Brevitas' trainer.
            settings[key] = _checked(actions.get(key, argparse.Action([], key)), value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise RefusedError(f"{path}: {key}: {error}.") from None
    return settings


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
    settings = _settings(path, parser)
    not_run = dict(_NOT_RUN)
    if not torch.cuda.is_available() and not settings.get("learned_round"):
        # Here it only saves GPU memory, and with it Brevitas asks for CUDA.
        not_run["gpxq_block_name"] = None
    if ignored := [key for key in not_run if settings.get(key)]:
        print(f"Ignoring {', '.join(ignored)} in {path}: no part of the model.", file=sys.stderr)
    recipe, for_trainer = parse_args(parser, [], settings | not_run | {"model": model})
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
        raise RefusedError(f"{path}: Brevitas rejects this recipe: {error}") from None
    _check_quantizers(path, recipe)
    return recipe, for_trainer


def _own_text(corpus: Corpus, recipe: argparse.Namespace, tokenizer: Any) -> Callable[..., Any]:
    """Brevitas knows only four data sets. It samples this text as it would WikiText."""
    ample = max(recipe.nsamples, 2) * recipe.seqlen
    text = corpus.text(tokenizer, ample, "train")
    tokens = len(tokenizer(text, verbose=False)["input_ids"])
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
    calibration: Corpus | None,
    load: Callable[[Any], Any],
    tokenizer: Any,
    kept: Sequence[str] = (),
) -> Any:
    """The model as Brevitas' own pipeline leaves it. `load` takes a dtype.

    The layers `kept` stay in float. That list is read only after `load`, which may fill it.
    """
    quantize = pipeline.layerwise_quantize

    def but_for_float_layers(model: Any, name_blacklist: list[str], **arguments: Any) -> Any:
        tower = [name for name, _ in model.named_modules() if in_tower(name)]
        return quantize(model=model, name_blacklist=[*name_blacklist, *tower, *kept], **arguments)

    def from_pretrained(_: str, dtype: Any, attn_implementation: str | None = None) -> Any:
        model = load(dtype)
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
    data = _own_text(calibration, recipe, tokenizer) if calibration else _named_data
    with ours, replaced_attributes(data_utils, load_raw_dataset=data):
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
