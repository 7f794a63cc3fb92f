"""`python -m benchmarks.verify_cost`: what `verify` takes with blocks of Llama-3.1-8B's shape.

Each model has random weights, and is verified in a process of its own. It needs 8 GB of disk.
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from brevitas_vllm import cli
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.engines.job import Job, JobResult
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.lockstep.workloads import DEFAULT_WORKLOADS
from brevitas_vllm.models.building import without_parameters
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup

_SHAPE: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
_SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


def _write(folder: Path, blocks: int, scheme: str | None) -> None:
    with without_parameters():
        config = LlamaConfig(**_SHAPE, num_hidden_layers=blocks)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in model.modules():
        for name, empty in module.named_parameters(recurse=False):
            values = torch.randn(empty.shape, dtype=torch.bfloat16).mul_(0.02).add_(empty.ndim == 1)
            setattr(module, name, torch.nn.Parameter(values, False))
    model.save_pretrained(folder / "float")
    if scheme:
        cli.main(["quantize", str(folder / "float"), f"--scheme={scheme}", f"-o={folder / scheme}"])


class _TimedEngines(Engines):
    """Adds up the time of each phase, by the first word of its progress."""

    def __init__(self) -> None:
        super().__init__(progress=self.begin)
        self.seconds: Counter[str] = Counter()
        self._phase, self._since = "", time.perf_counter()

    def begin(self, text: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since  # type: ignore[assignment]
        self._phase, self._since = text.partition(" ")[0], now

    def run(self, job: Job, on_run: Any = None) -> JobResult:
        self.job = job
        return super().run(job, on_run)


def _verify(folder: Path) -> str:
    done, free = threading.Event(), [shutil.disk_usage(tempfile.gettempdir()).free]

    def watch() -> None:
        while not done.wait(0.05):
            free.append(shutil.disk_usage(tempfile.gettempdir()).free)

    threading.Thread(target=watch, daemon=True).start()
    with _TimedEngines() as engines:
        reference = default_reference(open_checkpoint(folder))
        outcome = run_lockstep(engines, reference, Setup(folder, workloads=DEFAULT_WORKLOADS))
        done.set()
        assert not [str(finding) for finding in outcome.findings if not finding.ok]
        engines.begin("")
        recorded, engines.seconds = engines.seconds, Counter()
        engines.run(replace(engines.job, only_logits=True), lambda *_: engines.begin(""))
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    memory = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024
    return (
        f"disk {(free[0] - min(free)) / 1e6:,.0f} MB, the comparison's memory {memory / 1e6:,.0f} "
        f"MB and time {recorded['Comparing']:.0f} s, the engine's time "
        f"{recorded['Running']:.0f} s, or {engines.seconds['Running']:.0f} s with only its "
        "logits recorded"
    )


def _apart(step: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(step, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", help="a preset without calibration; by default, float")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2, 8])
    options = parser.parse_args()
    for blocks in options.blocks:
        with tempfile.TemporaryDirectory() as folder:
            _apart(_write, Path(folder), blocks, options.scheme)
            result = _apart(_verify, Path(folder, options.scheme or "float"))
            print(f"{blocks} blocks: {result}", flush=True)


if __name__ == "__main__":
    main()
