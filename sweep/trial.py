"""Takes one model type through each preset, `export` and lockstep."""

import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from brevitas.nn import QuantLinear
from torch import nn

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.tp_sizes import tp_sizes
from brevitas_vllm.engines.node import Node
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.lockstep.references.float_model import float_reference
from brevitas_vllm.lockstep.references.reference import Reference
from brevitas_vllm.models.implied import implied_values
from brevitas_vllm.quantization.kept import kept_by_a_preset
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.building import apply_format

from .failures import Failure, classify, failure_of, one_line
from .results import Outcome, PresetRun, Result, worst
from .tiny import tiny_config
from .weights import seeded_model

# Each preset runs at this TP size, or at 1 if the checkpoint cannot be split so.
_TP_SIZES = {"w4a16": 1, "w8a8": 2}
_ENGINE_ARGS = {"kv_cache_memory_bytes": 1 << 26}


@torch.no_grad()
def check_builds(model_type: str, folder: Path) -> None:
    """Raises unless transformers by itself can build the tiny model, run it and load it again."""
    model, tokens = seeded_model(tiny_config(model_type)), torch.arange(8, 40)[None]
    logits = model(tokens, use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("The float model's logits are not finite.")
    model.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder)
    torch.testing.assert_close(loaded(tokens, use_cache=False).logits, logits, atol=1e-3, rtol=0)


def _quantized_share(model: Any) -> float:
    """It counts the decoder's matrices, so neither embeddings nor the head nor a tower."""
    decoder = model.get_decoder() if hasattr(model.config, "text_config") else model.base_model
    head = model.get_output_embeddings()
    modules = [m for m in decoder.modules() if m is not head and not isinstance(m, nn.Embedding)]
    # A quantizer's own parameters, such as its scales, are no weights.
    layers = [module for module in modules if isinstance(module, QuantLinear)]
    quantizers = {part for layer in layers for part in layer.modules() if part is not layer}
    modules = [module for module in modules if module not in quantizers]
    matrices = {id(p): p.numel() for m in modules for p in m.parameters(False) if p.ndim > 1}
    quantized = {id(layer.weight) for layer in layers}
    return round(float(sum(matrices[each] for each in quantized) / sum(matrices.values())), 3)


class _Trial:
    """What its methods print becomes the type's log."""

    def __init__(self, engines: Engines, model_type: str, scratch: Path) -> None:
        self._engines, self._model_type, self._scratch = engines, model_type, scratch
        self._control = cache(lambda tp: self._attempt(f"float, TP {tp}", partial(self._float, tp)))
        self._tp = 1
        self._share: float | None = None

    def _attempt(self, title: str, run: Callable[[], Failure | None]) -> Failure | None:
        print(f"\n==== {title}")
        logs, new_log = [], Node.new_log

        def keeping(node: Node) -> str:
            logs.append(new_log(node))
            return logs[-1]

        # An `EngineError` has at most the end of the engine's log, and `Engines` drops the rest.
        with replaced_attributes(Node, new_log=keeping):
            try:
                failure = run()
            except Exception as error:
                traceback.print_exc()
                failure = failure_of(error, "".join(logs))
        if failure:
            print("---- The engine's log", "".join(logs), sep="\n")
        return failure

    def _lockstep(self, reference: Reference, folder: Path, tp: int) -> Failure | None:
        setup = Setup(folder, tp, engine_args=_ENGINE_ARGS)
        report = run_lockstep(self._engines, reference, setup).report()
        print(report, *report.failures, sep="\n")
        causes = [*report.failures, "The workload did not reach its regime."]
        return None if report.passed else Failure("findings", one_line(causes[0]))

    def _float(self, tp: int) -> Failure | None:
        model, folder = seeded_model(tiny_config(self._model_type)), self._scratch / f"float-tp{tp}"
        # A publisher's config has these, and so does an exported one.
        model.config.get_text_config().update(implied_values(model.config))
        model.save_pretrained(folder)
        return self._lockstep(float_reference(model), folder, tp)

    def _quantized(self, preset: str) -> Failure | None:
        model = prepare(seeded_model(tiny_config(self._model_type)))
        apply_format(model, preset, kept_by_a_preset(model))
        self._share = _quantized_share(model)
        export(model, self._scratch / preset)
        checkpoint, tp = Checkpoint(self._scratch / preset), _TP_SIZES[preset]
        if tp in tp_sizes(checkpoint) and not self._engines.lack_of_devices(tp):
            self._tp = tp
        reference = live_reference(QuantModel(model), checkpoint)
        return self._lockstep(reference, checkpoint.folder, self._tp)

    def _run(self, preset: str) -> PresetRun:
        self._tp = 1
        failure = self._attempt(preset, partial(self._quantized, preset))
        return PresetRun(preset, self._tp, *classify(failure, partial(self._control, self._tp)))

    def result(self) -> Result:
        start = time.monotonic()
        build = partial(check_builds, self._model_type, self._scratch / "float")
        if failure := self._attempt("transformers alone", build):
            return Result(Outcome.NOT_BUILT, failure.cause)
        runs = tuple(map(self._run, _TP_SIZES))
        seconds = round(time.monotonic() - start)
        return Result(worst(runs).outcome, worst(runs).cause, runs, self._share, seconds)


def run_trial(engines: Engines, model_type: str, log: Path) -> Result:
    """The log is written as the trial goes, so that it also tells how far a dead worker got."""
    with (
        log.open("w", buffering=1, encoding="utf-8") as file,
        redirect_stdout(file),
        redirect_stderr(file),
        tempfile.TemporaryDirectory() as scratch,
    ):
        result = _Trial(engines, model_type, Path(scratch)).result()
    if result.outcome == Outcome.PASSED:
        log.unlink()
    return result
