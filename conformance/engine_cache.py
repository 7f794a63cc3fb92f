"""Builds each model and runs each engine once, however many tests look at the result."""

import json
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import pytest
from brevitas.export.inference.manager import InferenceManager

from brevitas_vllm import export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.writer import add_generation_keys, write_weights
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.errors import NoBackendError, RefusedError
from brevitas_vllm.exporting.live.float_tensors import float_tensors, stored_config
from brevitas_vllm.exporting.live.quant_model import QuantModel, is_enabled
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.kernels.choice import VARIABLE
from brevitas_vllm.lockstep.references.adapter_loading import with_adapters
from brevitas_vllm.lockstep.references.float_model import float_reference
from brevitas_vllm.lockstep.references.reference import Reference
from brevitas_vllm.lockstep.workloads import DEFAULT_WORKLOADS, SEEDED_WORKLOADS, SHORT
from brevitas_vllm.models.architectures import Layout
from brevitas_vllm.models.departures import differences
from brevitas_vllm.models.implied import implied_values
from brevitas_vllm.verification.describe import describe
from brevitas_vllm.verification.diagnosis import failures_folder
from brevitas_vllm.verification.flags import served_dtype
from brevitas_vllm.verification.outcome import LockstepRun
from brevitas_vllm.verification.replay import SAVED_CHECKPOINT
from brevitas_vllm.verification.run import default_reference, run_checkpoint, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.adapters import save_adapters
from brevitas_vllm_fixtures.case_models import CaseModel, build
from brevitas_vllm_fixtures.methods import CHECKPOINTS, METHOD_FORMATS
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import DTYPES, tiny_model, tiny_processor

from .cases import HANDLERS, KERNELS, METHODS, Case
from .results import Results


@dataclass(frozen=True)
class CaseRun:
    case_model: CaseModel
    checkpoint: Checkpoint
    outcome: LockstepRun
    quant_model: QuantModel
    handlers: dict[str, set[str]]  # of each layer

    def layers_of(self, row: str) -> set[str]:
        """The checkpoint's names for the layers that have this row of the table."""
        return set(filter(None, map(self.quant_model.stored_name, self.case_model.layers[row])))


def _handlers(layer: Any) -> set[str]:
    """Brevitas itself says which handler each quantizer has."""
    proxies = filter(is_enabled, layer.children())
    found = (InferenceManager.handler_from_module(p, no_inheritance=True) for p in proxies)
    names = {handler.__name__ for handler in found if handler}
    return {ours for ours, theirs in HANDLERS.items() if theirs in names}


def save_float_model(
    model: Any, folder: Path, saves_itself: bool | None = None
) -> Callable[[str], str | None] | None:
    """Returns what gives the layers' names in the folder, unless transformers chose those."""
    quant_model = QuantModel(model)
    # vLLM cannot load some types as they save themselves, so they are stored as `export` would.
    if saves_itself is None:
        saves_itself = quant_model.architecture.stored == Layout()
    if not saves_itself:
        folder.mkdir()
        write_weights(float_tensors(quant_model), folder)
        (folder / "config.json").write_text(json.dumps(stored_config(quant_model)))
    else:
        model.config.get_text_config().update(implied_values(model.config))
        model.save_pretrained(folder)
    add_generation_keys(model.config, quant_model.architecture.generation_keys, folder)
    if processor := tiny_processor(model):
        processor.save_pretrained(folder)
    return None if saves_itself else quant_model.stored_name


class EngineCache(ExitStack):
    """Tests come case by case, and cases model by model, so only the latest of each is kept."""

    def __init__(self, option: Any, scratch: Path, results: Results) -> None:
        super().__init__()
        self._option, self._scratch, self._results = option, scratch, results
        self.engines, self._interpreting = (
            self.enter_context(Engines(option.engine_timeout, environment, option.node))
            for environment in ({}, {"TRITON_INTERPRET": "1"})
        )
        # With -k, a case runs only the workloads whose tests were chosen.
        self.chosen_workloads: dict[Case, list[str]] = {}
        self._kv_cache_dtype = dict(option.engine_arg).get("kv_cache_dtype", "auto")
        self._numbers, self._failures = count(), failures_folder(option.report)
        self.exported = lru_cache(1)(self._export)
        self._attempted = lru_cache(1)(self._attempt)
        self.control = lru_cache(1)(self._control)

    def _empty_folder(self, name: str) -> Path:
        """It has a new name each time, because vLLM remembers a tokenizer by its path."""
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        (self._scratch / name).mkdir()
        return self._scratch / name / str(next(self._numbers))

    def _export(self, case: Case) -> tuple[CaseModel, Checkpoint]:
        # The cached export loses its folder now, even if this one fails.
        self.exported.cache_clear()
        folder, shape = self._empty_folder("quantized"), case.shape(self.engines.platform.device)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            seed = self._option.seed + case.seed
            case_model = build(case.table, case.architecture, case.dtype, seed, **shape)
            export(case_model.model, folder, tiny_processor(case_model.model))
        return case_model, Checkpoint(folder)

    def _lockstep(
        self, case: Case, folder: Path, reference: Reference, run: Any = run_lockstep
    ) -> LockstepRun:
        is_stored = case.folder or case.table == METHODS
        environment = {} if is_stored else dict(MODEL_TYPES[case.architecture].environment)
        engines, on_cpu = self.engines, self.engines.platform.device == "cpu"
        if case.kernels:
            environment[VARIABLE] = ",".join(KERNELS[case.kernels])
            if on_cpu and "triton" in environment[VARIABLE]:
                engines = self._interpreting
        workloads = SEEDED_WORKLOADS if case.workloads else (SHORT,)
        workloads = DEFAULT_WORKLOADS if case.folder else workloads
        setup = Setup(
            folder,
            case.tp,
            self._option.seed + case.seed,
            self.chosen_workloads.get(case, list(workloads)),
            case.engine_args(engines.platform.device) | dict(self._option.engine_arg),
            environment,
            device=self._option.device,
            failures=(failures := self._failures / str(case)),
        )
        try:
            outcome: LockstepRun = run(engines, reference, setup)
        except NoBackendError as error:
            # A user who names a checkpoint wants an answer, so that case fails instead.
            raise error if case.folder else pytest.skip.Exception(str(error)) from None
        if not (case.folder or all(finding.ok for finding in outcome.findings)):
            shutil.copytree(folder, failures / SAVED_CHECKPOINT, dirs_exist_ok=True)
        return outcome

    def _with_adapters(self, case: Case, reference: Reference) -> Reference:
        if case.lora in (None, "unused"):
            return reference
        seed = self._option.seed + case.seed
        folders = save_adapters(reference.model, self._empty_folder("adapters"), seed)
        return with_adapters(reference, folders)

    def _attempt(self, case: Case) -> CaseRun | BaseException:
        try:
            case_model, checkpoint = self.exported(case.model)
            quant_model = QuantModel(case_model.model)
            reference = live_reference(quant_model, checkpoint)
            outcome = self._lockstep(case, checkpoint.folder, self._with_adapters(case, reference))
        except (Exception, pytest.skip.Exception) as error:
            # It is cached, and each of the case's tests raises it.
            return error
        handlers = {name: _handlers(found.core) for name, found in quant_model.layers.items()}
        self._results.new_engines[str(case)] = describe(outcome, handlers)
        return CaseRun(case_model, checkpoint, outcome, quant_model, handlers)

    def run(self, case: Case) -> CaseRun:
        run = self._attempted(case)
        if isinstance(run, BaseException):
            raise run
        return run

    def _control(self, case: Case) -> LockstepRun:
        """The same engine on a model that neither Brevitas nor the plugin has touched."""
        seed = self._option.seed + case.seed
        shape, folder = case.shape(self.engines.platform.device), self._empty_folder("float")
        model = tiny_model(case.architecture, DTYPES[case.dtype], seed=seed, **shape)
        name_of = save_float_model(model, folder, MODEL_TYPES[case.architecture].saves_itself)
        # `prepare` gives a quantized case the departures of its type, so its control has them too.
        reference = replace(float_reference(model, name_of), accepted=differences(model))
        outcome = self._lockstep(case, folder, reference)
        self._results.new_engines[str(case)] = describe(outcome, {})
        return outcome

    def method(self, case: Case) -> LockstepRun:
        """A checkpoint that another method's own tool has written."""
        checkpoint = open_checkpoint(CHECKPOINTS / case.architecture)
        accept = {*METHOD_FORMATS[case.architecture].departures, *self._option.accept}
        reference = default_reference(checkpoint, None, None, accept, self._kv_cache_dtype)
        try:
            outcome = self._lockstep(case, checkpoint.folder, reference)
        except RefusedError as error:
            if error.key != "fp8-attention":
                raise
            raise pytest.skip.Exception(str(error)) from None
        self._results.new_engines[str(case)] = describe(outcome, {})
        return outcome

    def verify(self, case: Case) -> LockstepRun:
        """A user's checkpoint, against the reference that is built from it."""
        config_path = dict(self._option.engine_arg).get("hf_config_path")
        checkpoint = open_checkpoint(case.folder, hf_config_path=config_path)
        # The case has the checkpoint's own dtype. --dtype moves it only if the device lacks that.
        dtypes = (DTYPES[name] for name in (case.dtype, *self._option.dtype))
        platform = self.engines.platform
        dtype = next((each for each in dtypes if each in platform.dtypes), None)
        accept, dtype = self._option.accept, served_dtype(checkpoint, platform, dtype)
        reference = default_reference(checkpoint, dtype, None, accept, self._kv_cache_dtype)
        run = partial(run_checkpoint, checkpoint=checkpoint, accept=accept)
        outcome = self._lockstep(case, case.folder, reference, run)
        self._results.new_engines[str(case)] = describe(outcome, {})
        return outcome
