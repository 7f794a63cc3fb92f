"""`python -m benchmarks.scale`: time and peak memory of each step, on models ten times apart.

It needs 15 GB of disk and 12 GB of memory. Each step runs in a process of its own, on one thread.
"""

import multiprocessing
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from brevitas_vllm import cli, export, verify
from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.exporting.convert.convert import convert
from brevitas_vllm.exporting.convert.options import ConvertOptions
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import apply_format

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "head_dim": 64}
_LARGE |= {"vocab_size": 129024, "num_attention_heads": 32, "num_key_value_heads": 8}


def _own(field: str) -> int:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def _measured(step: Callable[[], object]) -> str:
    """Memory is what the step adds to this process, with its engine, mapped files included."""
    done, before, peaks = threading.Event(), _own("VmRSS"), [0]

    def watch() -> None:
        while not done.wait(0.25):
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                peaks.append(_own("VmRSS") + sum(c.memory_full_info().pss for c in children))

    # Starts the system's own record of the peak afresh.
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    step()
    done.set()
    added = max(*peaks, _own("VmHWM")) - before
    return f"{time.perf_counter() - start:.0f} s, {added / 1e6:,.0f} MB"


def _write_large(folder: Path) -> None:
    config = AutoConfig.from_pretrained(_SMALL, **_LARGE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _export(name: str, folder: Path) -> str:
    model = apply_format(PretrainedModel(name).model(), "w8a16")
    size = sum(p.numel() for key, p in model.named_parameters() if "quant" not in key)
    # The weights are mapped from their file, and count as the model's only once they are read.
    assert all(parameter.max() < torch.inf for parameter in model.parameters())
    result = _measured(partial(export, model, folder / "ours"))
    brevitas_export(model, folder / "theirs")
    return f"{result}; the model has {size:,} parameters"


def _quantize(name: str, folder: Path) -> str:
    """The command keeps the model on disk."""
    command = "quantize", name, "--scheme=w8a16", "--device=cpu", "-o", str(folder / "from disk")
    result = _measured(partial(cli.main, command))
    shutil.rmtree(folder / "from disk")
    return result


def _convert(name: str, folder: Path) -> str:
    (folder / "converted").mkdir()
    return _measured(partial(convert, folder / "theirs", folder / "converted", ConvertOptions()))


def _load(name: str, folder: Path) -> str:
    cache = {"kv_cache_memory_bytes": 1 << 26}
    job = Job(str(folder / "converted"), "bfloat16", 1, just(Request([5], max_tokens=1)), cache)
    with Engines() as engines:
        return _measured(partial(engines.run, job))


def _verify(name: str, folder: Path) -> str:
    def check() -> None:
        report = verify(folder / "ours", workloads=["short"])
        assert report, str(report)

    return _measured(check)


def _apart(step: Callable[..., str | None], *arguments: object) -> str | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(step, *arguments).result()


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as large:
        _apart(_write_large, Path(large))
        for name in _SMALL, large:
            with tempfile.TemporaryDirectory() as folder:
                for step in _export, _quantize, _convert, _load, _verify:
                    print(f"{step.__name__[1:]}: {_apart(step, name, Path(folder))}", flush=True)
                for own in Path(folder).iterdir():
                    sizes = [file.stat().st_size // 10**6 for file in own.glob("*.safetensors")]
                    print(f"{own.name}: {sum(sizes):,} MB in {len(sizes)} files")


if __name__ == "__main__":
    main()
