"""Builds each model and runs each engine once, however many tests look at the result."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from brevitas.export.inference.manager import InferenceManager

from brevitas_vllm import RefusedError, export
from brevitas_vllm.capture.live import is_enabled, live_reference, quantized_linears
from brevitas_vllm.engine import Engines
from brevitas_vllm.errors import EngineError
from brevitas_vllm.format.reader import Checkpoint
from brevitas_vllm.verification import Outcome, run_lockstep
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import quantized_model

from .cases import DTYPES, Case


def layers_handled_by(model: Any, handler: str) -> set[str]:
    """Brevitas itself says which handler each quantizer has."""
    return {
        name
        for name, layer in quantized_linears(model).items()
        for proxy in filter(is_enabled, layer.children())
        if InferenceManager.handler_from_module(proxy, no_inheritance=True).__name__ == handler
    }


@dataclass(frozen=True)
class Subject:
    model: Any
    folder: Path


class Lab:
    def __init__(
        self, engines: Engines, scratch: Path, seed: int, engine_args: Mapping[str, Any]
    ) -> None:
        self.engines, self._scratch = engines, scratch
        self._seed, self._engine_args = seed, engine_args
        self._outcomes: dict[tuple[Case, bool], Outcome | Exception] = {}
        self.subject: Callable[[str, str, bool], Subject] = cache(self._build)

    def _build(self, architecture: str, dtype: str, quantized: bool) -> Subject:
        folder = self._scratch / f"{architecture}-{dtype}-{'quantized' if quantized else 'float'}"
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            if quantized:
                model = quantized_model(architecture, DTYPES[dtype], seed=self._seed)
                export(model, folder)
            else:
                model = tiny_model(architecture, DTYPES[dtype], seed=self._seed)
                model.save_pretrained(folder)
        return Subject(model, folder)

    def _run(self, case: Case, quantized: bool) -> Outcome:
        subject = self.subject(case.architecture, case.dtype, quantized)
        return run_lockstep(
            self.engines,
            subject.folder,
            live_reference(subject.model),
            Checkpoint(subject.folder).schemes if quantized else {},
            tp=case.tp,
            seed=self._seed,
            engine_args=self._engine_args,
        )

    def outcome(self, case: Case, *, quantized: bool = True) -> Outcome:
        key = case, quantized
        if key not in self._outcomes:
            try:
                self._outcomes[key] = self._run(case, quantized)
            except (EngineError, RefusedError) as error:
                self._outcomes[key] = error
        outcome = self._outcomes[key]
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        return outcome
