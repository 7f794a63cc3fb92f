"""Builds each model and runs each engine once, however many tests look at the result."""

import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from brevitas_vllm import RefusedError, export
from brevitas_vllm.capture.reference import live_reference
from brevitas_vllm.engine import Engines
from brevitas_vllm.errors import EngineError
from brevitas_vllm.format.reader import Checkpoint
from brevitas_vllm.lockstep.reference import Reference
from brevitas_vllm.verification import Outcome, run_lockstep
from brevitas_vllm_fixtures.models import DTYPES, tiny_model
from brevitas_vllm_fixtures.subjects import Subject, build

from .cases import Case


@dataclass(frozen=True)
class Run:
    subject: Subject
    checkpoint: Checkpoint
    outcome: Outcome


def _no_layer(name: str, device: object) -> NoReturn:
    raise KeyError(name)


class Lab:
    """Tests come case by case, and cases model by model, so only the latest of each is kept."""

    def __init__(
        self, engines: Engines, scratch: Path, seed: int, engine_args: Mapping[str, Any]
    ) -> None:
        self.engines, self._scratch = engines, scratch
        self._seed, self._engine_args = seed, engine_args
        self._exported = lru_cache(1)(self._export)
        self._attempted = lru_cache(1)(self._attempt)

    def _empty_folder(self, name: str) -> Path:
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        return self._scratch / name

    def _export(self, model: tuple[str, str, str]) -> tuple[Subject, Checkpoint]:
        folder = self._empty_folder("quantized")
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            subject = build(*model, seed=self._seed)
            export(subject.model, folder)
        return subject, Checkpoint(folder)

    def _lockstep(self, case: Case, folder: Path, reference: Reference) -> Outcome:
        arguments = {"pipeline_parallel_size": case.pp, **self._engine_args}
        return run_lockstep(
            self.engines, folder, reference, tp=case.tp, seed=self._seed, engine_args=arguments
        )

    def _attempt(self, case: Case) -> Run | Exception:
        try:
            subject, checkpoint = self._exported(case.model)
            reference = live_reference(subject.model, checkpoint)
            return Run(subject, checkpoint, self._lockstep(case, checkpoint.folder, reference))
        except (EngineError, RefusedError) as error:
            return error

    def run(self, case: Case) -> Run:
        run = self._attempted(case)
        if isinstance(run, Exception):
            raise run.with_traceback(None)
        return run

    def control(self, case: Case) -> Outcome:
        """The same engine on a model that neither Brevitas nor the plugin has touched."""
        model = tiny_model(case.architecture, DTYPES[case.dtype], seed=self._seed)
        folder = self._empty_folder("float")
        model.save_pretrained(folder)
        return self._lockstep(case, folder, Reference("the float model", model, {}, _no_layer))
