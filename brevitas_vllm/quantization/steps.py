"""The steps of `quantize`: loading a model, having Brevitas quantize it, and exporting it."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

from ..checkpoint.companions import MODULES, copy_companions
from ..checkpoint.model_card import CARD
from ..checkpoint.pretrained import PretrainedModel
from ..checkpoint.processors import tokenizer_of
from ..checkpoint.provenance import Provenance, Recipe, RecordedCalibration, stored_name
from ..checkpoint.summary import wrote
from ..checkpoint.writer import write_config
from ..errors import RefusedError
from ..exporting.live.export import export_quietly
from ..exporting.tokenization import check_processor, ensure_same_tokens, tokenizer_caveats
from ..models.offloading import compute_on, reporting_its_device
from ..refusals import REFUSALS
from ..utils.corpus import Corpus, read_text
from ..utils.devices import naming_lack_of_memory, usable_device
from ..utils.patching import replaced_attributes
from ..utils.printing import print_lines
from .kept import kept_by_a_preset, kept_in_float
from .options import QuantizeOptions
from .perplexity import Perplexity
from .presets import advice
from .solving.samples import read_calibration
from .solving.solve import solve_preset
from .source import commit_of, digest_of
from .work_folder import work_folder

_LESS_MEMORY = (
    "Free the device, or pass --device cpu. A preset needs less with fewer --calibration-tokens. "
    "A recipe uses the GPUs in CUDA_VISIBLE_DEVICES, and "
    "needs less of them with a lower nsamples or seqlen."
)
# Another release of any of these may give other codes.
_PACKAGES = "brevitas-vllm", "brevitas", "torch", "transformers"


def _try_processor(source: PretrainedModel, processor: Any) -> None:
    """`export` would refuse the same, but only after hours of calibration."""
    config = source.stored_config()
    check_processor(source.name, config, has_processor=hasattr(processor, "image_processor"))
    with tempfile.TemporaryDirectory() as folder:
        write_config(config, Path(folder))
        copy_companions(source.companions, Path(folder))
        ensure_same_tokens(Path(folder), processor)


@dataclass(frozen=True)
class QuantizedModel:
    model: Any
    provenance: Provenance


class QuantizeInputs:
    """What a preset and a recipe both start from."""

    def __init__(self, options: QuantizeOptions) -> None:
        self.options, self.device = options, usable_device(options.device)
        self.source = PretrainedModel(options.model, options.trust_remote_code, options.revision)
        self.files = self.source.companions
        if CARD in self.files:
            # A card that is not UTF-8 would otherwise be refused only after hours of calibration.
            read_text(self.files[CARD])
        names = options.calibration, options.perplexity
        self.calibration, self._text = (Corpus(x, options.text_field) if x else None for x in names)

    @cached_property
    def processor(self) -> Any:
        if (processor := self.source.processor()) is not None:
            _try_processor(self.source, processor)
        elif self.calibration or self._text or self.options.config:
            raise RefusedError(
                f"{self.source.name} has no tokenizer, which a recipe, --calibration or "
                "--perplexity needs to read text. Put its files in that folder."
            )
        return processor

    @cached_property
    def perplexity(self) -> Perplexity | None:
        tokenizer = tokenizer_of(self.processor)
        return Perplexity(self._text, tokenizer, self.device) if self._text else None

    def provenance(self, recipe: Recipe, calibration: RecordedCalibration | None) -> Provenance:
        return Provenance(
            original=stored_name(self.source.name, self.options.output),
            revision=self.source.revision,
            commit=commit_of(self.source),
            sha256=digest_of(self.source),
            recipe=recipe,
            calibration=calibration,
            versions={package: version(package) for package in _PACKAGES},
        )


@contextmanager
def _by_preset(inputs: QuantizeInputs, preset: str) -> Iterator[QuantizedModel]:
    """The model is offloaded, and reads from folders that last only until the block ends."""
    options, device, perplexity = inputs.options, inputs.device, inputs.perplexity
    calibration = recorded = None
    if inputs.calibration:
        with inputs.source.loading() as config:
            tokenizer = tokenizer_of(inputs.processor)
        tokens = options.calibration_tokens
        calibration = read_calibration(inputs.calibration, tokenizer, config, tokens)
        recorded = RecordedCalibration(sha256=calibration.sha256, tokens=calibration.tokens)
    else:
        print_lines([advice(preset)], sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        model = inputs.source.model(offload_to=Path(scratch))
        kept = kept_by_a_preset(model, options.keep_float)
        compute_on(model, device)
        recipe = Recipe(preset=preset, bits=options.bits, kept_in_float=kept)
        provenance = inputs.provenance(recipe, recorded)
        # The same model gives the same layers, wherever it lies and however it is named.
        settings = provenance.model_dump(exclude={"original", "revision"}) | {"on": device.type}
        with work_folder(options.output, settings) as work, reporting_its_device(model):
            if perplexity:
                perplexity.measure(model)
            methods = solve_preset(
                model, preset, calibration, bits=options.bits, kept=kept, device=device, work=work
            )
            recipe = recipe.model_copy(update={"methods": methods})
            yield QuantizedModel(model, provenance.model_copy(update={"recipe": recipe}))


@contextmanager
def _by_recipe(inputs: QuantizeInputs, path: Path) -> Iterator[QuantizedModel]:
    # Brevitas' entry point takes seconds to import, and presets do without it.
    from .recipe import own_text, read_recipe, recorded_settings, run_recipe

    recipe, for_trainer = read_recipe(path, inputs.source.name)
    if recipe.rotation == "fused_no_fx" and MODULES in inputs.files:
        raise REFUSALS["rotated-pooling"].error(str(path))
    tokenizer, perplexity = tokenizer_of(inputs.processor), inputs.perplexity
    settings = recorded_settings(path, recipe, has_own_text=inputs.calibration is not None)
    text = recorded = None
    if inputs.calibration:
        text, recorded = own_text(inputs.calibration, recipe, tokenizer)
    kept: list[str] = []

    def load(dtype: Any) -> Any:
        model = inputs.source.model(dtype)
        kept.extend(kept_in_float(model, inputs.options.keep_float))
        if perplexity:
            perplexity.measure(model)
        return model

    model = run_recipe(recipe, for_trainer, text, load, tokenizer, kept)
    made = Recipe(settings=settings, kept_in_float=kept)
    yield QuantizedModel(model, inputs.provenance(made, recorded))


def quantized(inputs: QuantizeInputs) -> AbstractContextManager[QuantizedModel]:
    if inputs.options.config:
        return _by_recipe(inputs, inputs.options.config)
    assert inputs.options.scheme
    return _by_preset(inputs, inputs.options.scheme)


def write_checkpoint(options: QuantizeOptions, out: TextIO) -> Provenance:
    # accelerate warns that the model is offloaded, which is just what a preset asks for.
    quiet = replaced_attributes(logging.getLogger("accelerate.big_modeling"), disabled=True)
    inputs, output = QuantizeInputs(options), options.output
    with quiet, naming_lack_of_memory(_LESS_MEMORY), ExitStack() as stack:
        result = stack.enter_context(quantized(inputs))
        model, provenance = result.model, result.provenance
        export_quietly(
            model,
            output,
            inputs.processor,
            inputs.files,
            overwrite=options.overwrite,
            provenance=provenance,
        )
        # From here on there is nothing to resume, so an error must not keep the solved layers.
        stack.enter_context(closing(stack.pop_all()))
        print_lines([*tokenizer_caveats(inputs.files), *wrote(output)], out)
        # This comes last, so that running out of memory here does not cost the checkpoint.
        if perplexity := inputs.perplexity:
            perplexity.measure(model)
            print_lines([perplexity], out)
            provenance = provenance.model_copy(update={"perplexity": perplexity.recorded(output)})
            provenance.write(output)
    return provenance
