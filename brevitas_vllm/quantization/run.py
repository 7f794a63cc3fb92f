"""`quantize`: loads a model, and has Brevitas quantize it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.companions import MODULES, copy_companions
from ..checkpoint.pretrained import PretrainedModel
from ..checkpoint.processors import tokenizer_of
from ..checkpoint.writer import write_config
from ..errors import RefusedError
from ..exporting.tokenization import check_processor, ensure_same_tokens
from ..models.offloading import compute_on
from ..refusals import REFUSALS
from ..utils.corpus import Corpus
from .apply import apply_preset
from .attention import calibration_windows, quantize_attention
from .kept import kept_in_float
from .perplexity import Perplexity
from .presets import CALIBRATED_PRESETS


def _try_processor(source: PretrainedModel, processor: Any) -> None:
    """`export` would refuse the same, but only after hours of calibration."""
    config = source.stored_config()
    check_processor(source.name, config, has_processor=hasattr(processor, "image_processor"))
    with tempfile.TemporaryDirectory() as folder:
        write_config(config, Path(folder))
        copy_companions(source.companions, Path(folder))
        ensure_same_tokens(Path(folder), processor)


def quantize(
    source: PretrainedModel,
    how: str | Path,
    calibration: Corpus | None,
    evaluation: Corpus | None,
    device: torch.device,
    scratch: Path,
    keep_float: Sequence[str] = (),
) -> tuple[Any, Any, Perplexity | None]:
    """Quantizes `source` by a preset's name or a recipe's path.

    Returns the model, its processor, and the `Perplexity` that measured the float model, if any.
    After a preset the model is offloaded, and needs the folder `scratch` for as long as it is used.
    """
    if isinstance(how, Path):
        # Brevitas' entry point takes seconds to import, and presets do without it.
        from .recipe import read_recipe, run_recipe

        arguments = read_recipe(how, source.name)
        if arguments[0].rotation == "fused_no_fx" and MODULES in source.companions:
            raise REFUSALS["rotated-pooling"].error(str(how))
    processor = source.processor()
    if processor is None and (evaluation or calibration or isinstance(how, Path)):
        raise RefusedError(
            f"{source.name} has no tokenizer, which a recipe, --calibration or --perplexity needs "
            "to read text. Put its files in that folder."
        )
    if processor is not None:
        _try_processor(source, processor)
    tokenizer = tokenizer_of(processor)
    perplexity = Perplexity(evaluation, tokenizer, device) if evaluation else None

    kept: list[str] = []

    def measured(model: Any) -> Any:
        kept.extend(kept_in_float(model, keep_float))
        if perplexity:
            perplexity.measure(model)
        return model

    if isinstance(how, Path):
        model = run_recipe(
            *arguments, calibration, lambda dtype: measured(source.model(dtype)), tokenizer, kept
        )
        return model, processor, perplexity
    windows = calibration_windows(calibration, tokenizer) if calibration else ()
    model = source.model(offload_to=scratch)
    compute_on(model, device)
    measured(model)
    if how in CALIBRATED_PRESETS:
        quantize_attention(model, CALIBRATED_PRESETS[how], windows, device)
    return apply_preset(model, how, kept), processor, perplexity
