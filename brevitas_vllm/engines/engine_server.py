"""The process that starts engines for `pool.Engines`. It holds no model; vLLM's workers do."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import RefusedError
from ..plugin.kernels import lacking_kernels
from ..reference_platform import VARIABLE
from ..utils.garbage import collect_less_often
from ..utils.patching import replaced_attributes, temporary_environment
from ..vllm_compat import Feature, obstacle, require
from ..vllm_compat.contracts.engines import RUN_IN_SUBPROCESS, YIELD_WHILE_WAITING
from .arguments import batch_defaults, engine_arguments, engine_facts
from .driver import run_plan, scheduler_of, take_recordings
from .failures import FOLDER_VARIABLE, engine_failure, failure_of
from .heartbeat import beating
from .job import RECORDED_VARIABLE, Job, JobResult, Platform, Progress, RecordedWorkload


def find_platform() -> Platform:
    import vllm.platforms

    chosen = vllm.platforms.resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform")
    if chosen:
        os.environ[VARIABLE] = "reference"
    platform = vllm.platforms.current_platform
    on_cpu = platform.device_type == "cpu"
    return Platform(
        name=type(platform).__name__,
        chosen_for_lack_of_another=chosen,
        vllm_version=vllm.__version__,
        device=platform.device_type,
        dtypes=tuple(platform.supported_dtypes),
        devices=None if on_cpu else platform.device_count(),
        lacking_kernels=lacking_kernels(),
    )


def _import_before_forking(platform: Platform) -> None:
    """On a CPU, workers are forked from this process, so importing here saves time in each."""
    from ..kernels.cpu.panels import loops

    modules = ["plugin.embedding", "plugin.experts", "plugin.linear", "plugin.loading.model_loader"]
    modules += ["recorder"]
    features = [Feature.SERVING, Feature.EXPERTS, Feature.RECORDING_EXPERTS]
    if platform.name == "ReferencePlatform":
        modules += ["reference_platform.worker"]
        features += [each for each in Feature if each.is_of_reference_platform]
    # A worker that needs a feature which vLLM has broken refuses it, and the others serve.
    for module in modules:
        with suppress(ImportError, RefusedError):
            import_module(f"..{module}", __package__)
    for feature in features:
        obstacle(feature)
    # numba takes seconds to load its first loop. If that fails, the probe will say so later.
    with suppress(Exception):
        loops().quantize_loop()
    if not obstacle(Feature.QUICK_STARTS):
        YIELD_WHILE_WAITING.set(partial(time.sleep, 0.001))
        RUN_IN_SUBPROCESS.set(lambda fn: fn())
    # vLLM unfreezes the garbage collector when an engine starts or ends, which makes every process
    # walk all imported objects again.
    gc.unfreeze = lambda: None


def _run_workloads(llm: Any, job: Job, tell: Callable[[Any], None]) -> JobResult:
    facts, left_out = engine_facts(llm.llm_engine.vllm_config, scheduler_of(llm), job), {}
    llm.collective_rpc("brevitas_expect", args=(job.float_layers, job.sampling))
    for name, planner in job.workloads.items():
        if isinstance(plan := planner(facts), str):
            left_out[name] = plan
            continue
        tell(Progress(f"Running the workload {name}"))
        llm.collective_rpc("brevitas_start_recording", args=(plan.compares_bits,))
        requests = run_plan(llm, plan, facts, job.banned_tokens)
        llm.collective_rpc("brevitas_stop_recording")
        tell(RecordedWorkload(name, facts, requests, take_recordings(llm)))
    return JobResult(facts, left_out)


def _run(job: Job, workers: list[Any], tell: Callable[[Any], None]) -> JobResult:
    """Adds vLLM's worker processes to `workers`, so that the caller can see how they ended."""
    import vllm

    tell(Progress("Starting the engine"))
    with batch_defaults(job):
        llm = vllm.LLM(**engine_arguments(job))
    workers += multiprocessing.active_children()
    try:
        result = job.script(llm) if job.script else None
        return replace(_run_workloads(llm, job, tell), script_result=result)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _follow(job: Job, requests: "Connection[Any, Any]") -> None:
    """What `vllm serve --headless` does on a further node, on its own copy of the checkpoint."""
    require(Feature.SEVERAL_MACHINES)
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    with tempfile.TemporaryDirectory() as folder:
        for name, content in iter(requests.recv, None):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        arguments = EngineArgs(**engine_arguments(replace(job, folder=folder)))
        with batch_defaults(job):
            config = arguments.create_engine_config(UsageContext.LLM_CLASS, headless=True)
        executor = MultiprocExecutor(config, monitor_workers=False)
        requests.recv()
        executor.shutdown()


def _deaths(workers: Sequence[Any]) -> Iterator[str]:
    for worker in workers:
        # Once one worker has died, vLLM ends the others with SIGTERM.
        if worker.exitcode not in (None, 0, -signal.SIGTERM):
            yield f"Worker proc {worker.name} died unexpectedly (exit code: {worker.exitcode})"


def _environment(job: Job, failures: str) -> dict[str, str]:
    return {
        # A graph that was compiled with the recorder in it must never serve, or the reverse.
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        # Triton would multiply float32 in TF32, whose 10 bits are far outside a float32 bound.
        "TRITON_F32_DEFAULT": "ieee",
        **job.environment,
        FOLDER_VARIABLE: failures,
        RECORDED_VARIABLE: job.recorded,
    }


def _answer(job: Job, requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    def tell(message: Progress | RecordedWorkload) -> None:
        answers.send(message)
        if isinstance(message, RecordedWorkload):
            requests.recv()

    workers: list[Any] = []
    with (
        tempfile.TemporaryDirectory() as failures,
        temporary_environment(_environment(job, failures)),
        # Downloads and lm-evaluation-harness show their progress in no other way.
        replaced_attributes(tqdm, update=beating(tqdm.update)),
    ):
        try:
            if job.engine_args.get("node_rank"):
                _follow(job, requests)
            else:
                answers.send(_run(job, workers, tell))
        except Exception as error:
            answers.send(engine_failure(error, Path(failures), list(_deaths(workers))))


def _result_of(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return failure_of(error)


def main(requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    """Answers with the platform, and then with a result or a failure for each job."""
    try:
        platform = find_platform()
        require(Feature.ENGINES)
        if platform.devices is None:
            _import_before_forking(platform)
    except Exception as error:
        answers.send(failure_of(error, needs_log=True))
        return
    answers.send(platform)
    while True:
        job: Job | Callable[[], Any] = requests.recv()
        if not isinstance(job, Job):
            answers.send(_result_of(job))
            continue
        # vLLM collects garbage at each start, which takes seconds over all that has been imported.
        gc.freeze()
        _answer(job, requests, answers)


if __name__ == "__main__":
    collect_less_often()
    try:
        main(*(Connection(int(pipe)) for pipe in sys.argv[1:]))
    except Exception:
        traceback.print_exc()
    # Python's own exit would wait for workers that may hang.
    os._exit(1)
