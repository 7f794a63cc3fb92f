"""Builds each model and runs each engine once, however many tests look at the result."""

import json
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from brevitas_vllm import RefusedError, export
from brevitas_vllm.architectures import Layout
from brevitas_vllm.capture.floats import float_tensors, stored_config
from brevitas_vllm.capture.reference import live_reference
from brevitas_vllm.capture.structure import Structure
from brevitas_vllm.engine import Engines
from brevitas_vllm.errors import EngineError
from brevitas_vllm.format.reader import Checkpoint
from brevitas_vllm.format.writer import write_weights
from brevitas_vllm.kernels.choice import VARIABLE
from brevitas_vllm.lockstep.reference import Reference
from brevitas_vllm.verification import Outcome, run_lockstep
from brevitas_vllm_fixtures.architectures import ARCHITECTURES
from brevitas_vllm_fixtures.models import DTYPES, tiny_model, tiny_processor
from brevitas_vllm_fixtures.subjects import Subject, build

from .cases import KERNELS, Case

# vLLM's mode for a CPU, which traces the whole model once.
_COMPILE_ON_CPU = {"mode": 2, "backend": "inductor"}


@dataclass(frozen=True)
class Run:
    subject: Subject
    checkpoint: Checkpoint
    outcome: Outcome
    structure: Structure

    def layers_of(self, row: str) -> set[str]:
        """By their names in the checkpoint."""
        return set(filter(None, map(self.structure.stored_name, self.subject.layers[row])))


def _no_layer(name: str, device: object) -> NoReturn:
    raise KeyError(name)


class Lab:
    """Tests come case by case, and cases model by model, so only the latest of each is kept."""

    def __init__(
        self, engines: Engines, scratch: Path, seed: int, engine_args: Mapping[str, Any]
    ) -> None:
        self.engines, self._scratch = engines, scratch
        self.interpreting = Engines(timeout=600, environment={"TRITON_INTERPRET": "1"})
        self._seed, self._engine_args = seed, engine_args
        self._numbers = count()
        self._exported = lru_cache(1)(self._export)
        self._attempted = lru_cache(1)(self._attempt)

    def _empty_folder(self, name: str) -> Path:
        """With a new name each time, because vLLM remembers a tokenizer by its path."""
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        (self._scratch / name).mkdir()
        return self._scratch / name / str(next(self._numbers))

    def _export(self, model: tuple[str, str, str]) -> tuple[Subject, Checkpoint]:
        folder = self._empty_folder("quantized")
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            subject = build(*model, seed=self._seed)
            export(subject.model, folder, tiny_processor(subject.model))
        return subject, Checkpoint(folder)

    def _lockstep(self, case: Case, folder: Path, reference: Reference) -> Outcome:
        layout = {"pipeline_parallel_size": case.pp, "enable_expert_parallel": case.expert_parallel}
        environment = dict(ARCHITECTURES[case.architecture].environment)
        engines, on_cpu = self.engines, self.engines.platform.device == "cpu"
        if case.kernels:
            environment[VARIABLE] = ",".join(KERNELS[case.kernels])
            if on_cpu and "triton" in environment[VARIABLE]:
                engines = self.interpreting
        if case.compiled:
            # Hooks inside our operator still run, but not in the replay of a CUDA graph.
            compilation = {"cudagraph_mode": "NONE"} | (_COMPILE_ON_CPU if on_cpu else {})
            layout |= {"enforce_eager": False, "compilation_config": compilation}
        return run_lockstep(
            engines,
            folder,
            reference,
            tp=case.tp,
            seed=self._seed,
            engine_args={**layout, **self._engine_args},
            environment=environment,
        )

    def _attempt(self, case: Case) -> Run | Exception:
        try:
            subject, checkpoint = self._exported(case.model)
            structure = Structure(subject.model)
            outcome = self._lockstep(case, checkpoint.folder, live_reference(structure, checkpoint))
            return Run(subject, checkpoint, outcome, structure)
        except (EngineError, RefusedError) as error:
            return error

    def run(self, case: Case) -> Run:
        run = self._attempted(case)
        if isinstance(run, Exception):
            raise run.with_traceback(None)
        return run

    def control(self, case: Case, *, vllm_modules: bool = True) -> Outcome:
        """The same engine on a model that neither Brevitas nor the plugin has touched."""
        model = tiny_model(case.architecture, DTYPES[case.dtype], seed=self._seed)
        folder, structure = self._empty_folder("float"), Structure(model)
        known = structure.architecture
        if known.stored != Layout():  # vLLM may not load what its own class would save
            folder.mkdir()
            write_weights(float_tensors(structure), folder)
            (folder / "config.json").write_text(json.dumps(stored_config(structure)))
        else:
            model.save_pretrained(folder)
        if processor := tiny_processor(model):
            processor.save_pretrained(folder)
        known = known if vllm_modules else replace(known, in_vllm={})
        reference = Reference("the float model", model, known, {}, {}, _no_layer)
        return self._lockstep(case, folder, reference)
