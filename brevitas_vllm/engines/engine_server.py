"""The process that starts engines for `pool.Engines`. It holds no model; vLLM's workers do."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..checkpoint.files import read_json
from ..lockstep.images import has_processor
from ..lockstep.requests import Request
from ..reference_platform import VARIABLE
from ..utils.patching import temporary_environment
from .failures import FOLDER_VARIABLE, engine_failure, failure_of
from .job import Job, JobResult, Platform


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
    )


def _import_before_forking() -> None:
    """On a CPU, workers are forked from this process, so importing here saves time in each."""
    from vllm.model_executor.models import registry

    from ..plugin import embedding, experts, linear, model_loader  # noqa: F401
    from . import recorder  # noqa: F401

    # To inspect a class of model, vLLM would otherwise import itself again in a new process.
    registry._run_in_subprocess = lambda fn: fn()
    # vLLM unfreezes the garbage collector when an engine starts or ends, which makes every process
    # walk all imported objects again.
    gc.unfreeze = lambda: None


def _prompt(request: Request) -> Any:
    if image := request.image:
        return {"prompt_token_ids": image.prompt, "multi_modal_data": {"image": image.pixels}}
    return {"prompt_token_ids": request.tokens}


def _loads_vision_tower(job: Job) -> bool:
    """For a Brevitas checkpoint, the tower is loaded as in `vllm serve`, to show that it loads."""
    if job.float_layers:
        return any(request.image for request in job.requests)
    # An exported mllama has a processor but no tower.
    folder = Path(job.folder)
    return has_processor(folder) and "vision_config" in read_json(folder / "config.json")


def _arguments(job: Job) -> dict[str, Any]:
    longest = max(len(request.tokens) for request in job.requests) + job.new_tokens
    takes_images = _loads_vision_tower(job)
    return {
        "model": job.folder,
        "dtype": job.dtype,
        "tensor_parallel_size": job.tp,
        # Even one rank gets a worker process, so that no engine leaves state in this process.
        "distributed_executor_backend": "mp",
        "worker_extension_cls": f"{__package__}.recorder.Recorder",
        "enforce_eager": True,
        "skip_tokenizer_init": not takes_images,
        "language_model_only": not takes_images,
        # Profiling would run the largest image and video that the model allows.
        "skip_mm_profiling": True,
        "enable_prefix_caching": False,
        "max_model_len": longest,
        "max_num_seqs": len(job.requests),
        # Prefill then takes three steps, so some batches mix it with decode, even in a pipeline.
        "max_num_batched_tokens": 16,
        # By default vLLM takes most of the device's memory, but the reference may need some too.
        "kv_cache_memory_bytes": 1 << 29,
        "gpu_memory_utilization": 0.05,
        **job.engine_args,
    }


def _generate(llm: Any, job: Job) -> JobResult:
    from vllm import SamplingParams

    llm.collective_rpc("brevitas_expect_float_layers", args=(job.float_layers,))
    llm.collective_rpc("brevitas_start_recording")
    sampling = SamplingParams(
        temperature=0,
        max_tokens=job.new_tokens,
        ignore_eos=True,
        detokenize=False,
        logprobs=job.top_tokens,
        logit_bias=dict.fromkeys(job.banned_tokens, -100.0),
    )
    # Unlike `generate`, this returns the ids by which the scheduler names the requests.
    request_ids = llm.enqueue(list(map(_prompt, job.requests)), sampling, use_tqdm=False)
    answers = [output.outputs[0] for output in llm.wait_for_completion(use_tqdm=False)]
    return JobResult(
        request_ids,
        [list(answer.token_ids) for answer in answers],
        llm.collective_rpc("brevitas_take_recording"),
        [[set(top or ()) for top in answer.logprobs or ()] for answer in answers],
    )


def _run(job: Job, workers: list[Any]) -> JobResult:
    """Adds vLLM's worker processes to `workers`, so that the caller can see how they ended."""
    import vllm

    llm = vllm.LLM(**_arguments(job))
    workers += multiprocessing.active_children()
    try:
        return _generate(llm, job)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _follow(job: Job, requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    """What `vllm serve --headless` does on a further node, on its own copy of the checkpoint."""
    from vllm import EngineArgs
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    with tempfile.TemporaryDirectory() as folder:
        for name, content in iter(requests.recv, None):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        arguments = EngineArgs(**_arguments(replace(job, folder=folder)))
        config = arguments.create_engine_config(headless=True)
        executor = MultiprocExecutor(config, monitor_workers=False)
        answers.send("started")
        requests.recv()
        executor.shutdown()


def _deaths(workers: Sequence[Any]) -> Iterator[str]:
    for worker in workers:
        # Once one worker has died, vLLM ends the others with SIGTERM.
        if worker.exitcode not in (None, 0, -signal.SIGTERM):
            yield f"Worker proc {worker.name} died unexpectedly (exit code: {worker.exitcode})"


def _answer(job: Job, requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    workers: list[Any] = []
    with (
        tempfile.TemporaryDirectory() as failures,
        temporary_environment({**job.environment, FOLDER_VARIABLE: failures}),
    ):
        try:
            if job.engine_args.get("node_rank"):
                _follow(job, requests, answers)
            else:
                answers.send(_run(job, workers))
        except Exception as error:
            answers.send(engine_failure(error, Path(failures), list(_deaths(workers))))


def main(requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    """Answers with the platform, and then with a result or a failure for each job."""
    try:
        platform = find_platform()
        if platform.devices is None:
            _import_before_forking()
    except Exception as error:
        answers.send(failure_of(error, needs_log=True))
        return
    answers.send(platform)
    while True:
        job: Job = requests.recv()
        # vLLM collects garbage at each start, which takes seconds over all that has been imported.
        gc.freeze()
        _answer(job, requests, answers)


if __name__ == "__main__":
    try:
        main(*(Connection(int(pipe)) for pipe in sys.argv[1:]))
    except Exception:
        traceback.print_exc()
    # Python's own exit would wait for workers that may hang.
    os._exit(1)
