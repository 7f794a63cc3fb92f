"""Builds each model and runs each engine once, however many tests look at the result."""

import json
import shutil
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from brevitas.export.inference.manager import InferenceManager

from brevitas_vllm import export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.writer import write_weights
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.exporting.live.float_tensors import float_tensors, stored_config
from brevitas_vllm.exporting.live.quant_model import QuantModel, is_enabled
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.kernels.choice import VARIABLE
from brevitas_vllm.lockstep.rebuild import rebuild
from brevitas_vllm.lockstep.reference import Reference
from brevitas_vllm.models.architectures import Layout
from brevitas_vllm.verification.verify import LockstepRun, run_lockstep
from brevitas_vllm_fixtures.case_models import CaseModel, build
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import DTYPES, tiny_model, tiny_processor

from .cases import HANDLERS, KERNELS, Case
from .describe import describe
from .results import Results

# vLLM's mode for a CPU, which traces the whole model once.
_COMPILE_ON_CPU = {"mode": 2, "backend": "inductor"}
_SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}


@dataclass(frozen=True)
class CaseRun:
    case_model: CaseModel
    checkpoint: Checkpoint
    outcome: LockstepRun
    quant_model: QuantModel
    handlers: dict[str, set[str]]  # of each layer

    def layers_of(self, row: str) -> set[str]:
        """By their names in the checkpoint."""
        return set(filter(None, map(self.quant_model.stored_name, self.case_model.layers[row])))


def _no_layer(name: str, device: object) -> NoReturn:
    raise KeyError(name)


def _handlers(layer: Any) -> set[str]:
    """Brevitas itself says which handler each quantizer has."""
    proxies = filter(is_enabled, layer.children())
    found = (InferenceManager.handler_from_module(p, no_inheritance=True) for p in proxies)
    names = {handler.__name__ for handler in found if handler}
    return {ours for ours, theirs in HANDLERS.items() if theirs in names}


class EngineCache(ExitStack):
    """Tests come case by case, and cases model by model, so only the latest of each is kept."""

    def __init__(self, option: Any, scratch: Path, results: Results) -> None:
        super().__init__()
        self._option, self._scratch, self._results = option, scratch, results
        self.engines, self._interpreting = (
            self.enter_context(Engines(option.engine_timeout, environment, option.node))
            for environment in ({}, {"TRITON_INTERPRET": "1"})
        )
        self._numbers = count()
        self.exported = lru_cache(1)(self._export)
        self._attempted = lru_cache(1)(self._attempt)

    def _empty_folder(self, name: str) -> Path:
        """With a new name each time, because vLLM remembers a tokenizer by its path."""
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        (self._scratch / name).mkdir()
        return self._scratch / name / str(next(self._numbers))

    def _export(
        self, table: str, architecture: str, dtype: str, seed: int
    ) -> tuple[CaseModel, Checkpoint]:
        folder = self._empty_folder("quantized")
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            case_model = build(table, architecture, dtype, self._option.seed + seed)
            export(case_model.model, folder, tiny_processor(case_model.model))
        return case_model, Checkpoint(folder)

    def _lockstep(self, case: Case, folder: Path, reference: Reference) -> LockstepRun:
        layout = {"pipeline_parallel_size": case.pp, "enable_expert_parallel": case.expert_parallel}
        layout |= {} if case.folder else _SMALL_CACHE
        environment = {} if case.folder else dict(MODEL_TYPES[case.architecture].environment)
        engines, on_cpu = self.engines, self.engines.platform.device == "cpu"
        if case.kernels:
            environment[VARIABLE] = ",".join(KERNELS[case.kernels])
            if on_cpu and "triton" in environment[VARIABLE]:
                engines = self._interpreting
        if case.compiled:
            # Hooks inside our operator still run, but not in the replay of a CUDA graph.
            compilation = {"cudagraph_mode": "NONE"} | (_COMPILE_ON_CPU if on_cpu else {})
            layout |= {"enforce_eager": False, "compilation_config": compilation}
        return run_lockstep(
            engines,
            folder,
            reference,
            tp=case.tp,
            seed=self._option.seed + case.seed,
            engine_args=layout | dict(self._option.engine_arg),
            environment=environment,
            device=self._option.device,
        )

    def _attempt(self, case: Case) -> CaseRun | Exception:
        try:
            case_model, checkpoint = self.exported(*case.model)
            quant_model = QuantModel(case_model.model)
            outcome = self._lockstep(
                case, checkpoint.folder, live_reference(quant_model, checkpoint)
            )
        except Exception as error:  # each of the case's tests raises it
            return error
        handlers = {name: _handlers(found.core) for name, found in quant_model.layers.items()}
        self._results.new_engines[str(case)] = describe(outcome, checkpoint.layers, handlers)
        return CaseRun(case_model, checkpoint, outcome, quant_model, handlers)

    def run(self, case: Case) -> CaseRun:
        run = self._attempted(case)
        if isinstance(run, Exception):
            raise run
        return run

    def control(self, case: Case, *, vllm_modules: bool = True) -> LockstepRun:
        """The same engine on a model that neither Brevitas nor the plugin has touched."""
        model = tiny_model(
            case.architecture, DTYPES[case.dtype], seed=self._option.seed + case.seed
        )
        folder, quant_model = self._empty_folder("float"), QuantModel(model)
        known = quant_model.architecture
        if known.stored != Layout():  # vLLM may not load what its own class would save
            folder.mkdir()
            write_weights(float_tensors(quant_model), folder)
            (folder / "config.json").write_text(json.dumps(stored_config(quant_model)))
        else:
            model.save_pretrained(folder)
        if processor := tiny_processor(model):
            processor.save_pretrained(folder)
        known = known if vllm_modules else replace(known, in_vllm={})
        reference = Reference("the float model", model, known, {}, {}, _no_layer)
        outcome = self._lockstep(case, folder, reference)
        if vllm_modules:
            self._results.new_engines[str(case)] = describe(outcome, {}, {})
        return outcome

    def verify(self, case: Case) -> LockstepRun:
        """A user's checkpoint, against the reference that is rebuilt from it."""
        checkpoint = Checkpoint(case.folder)
        outcome = self._lockstep(case, case.folder, rebuild(checkpoint))
        self._results.new_engines[str(case)] = describe(outcome, checkpoint.layers, {})
        return outcome
