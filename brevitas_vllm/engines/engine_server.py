"""The process that starts engines for `engine.pool.Engines`. It holds no model; its workers do."""

import gc
import os
import sys
import tempfile
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..checkpoint.files import read_json
from ..lockstep.images import has_processor
from ..lockstep.requests import Job, JobResult, Platform, Request
from ..reference_platform import VARIABLE
from ..utils.patching import temporary_environment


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
    """With no device to keep untouched, what every engine needs is imported once, and here."""
    from vllm.model_executor.models import registry

    from ..plugin import coverage, experts, linear  # noqa: F401
    from . import recorder  # noqa: F401

    # vLLM would import itself again in another process, for each new class of model.
    registry._run_in_subprocess = lambda fn: fn()
    # And it would walk all that for garbage, in each process, whenever an engine starts or ends.
    gc.unfreeze = lambda: None


def _prompt(request: Request) -> Any:
    if image := request.image:
        return {"prompt_token_ids": image.prompt, "multi_modal_data": {"image": image.pixels}}
    return {"prompt_token_ids": request.tokens}


def _arguments(job: Job) -> dict[str, Any]:
    longest = max(len(request.tokens) for request in job.requests) + job.new_tokens
    # With a processor, `vllm serve` would load the vision tower too. mllama's has none left.
    takes_images = has_processor(Path(job.folder)) and "vision_config" in read_json(
        Path(job.folder, "config.json")
    )
    return {
        "model": job.folder,
        "dtype": job.dtype,
        "tensor_parallel_size": job.tp,
        # Worker processes even for one rank, so that no engine leaves state in this process.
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
        # Prefill takes three steps, so it meets decode even with two batches in a pipeline.
        "max_num_batched_tokens": 16,
        # A few short requests. By default vLLM would claim the device, where the reference may be.
        "kv_cache_memory_bytes": 1 << 29,
        "gpu_memory_utilization": 0.05,
        **job.engine_args,
    }


def _run(job: Job) -> JobResult | None:
    """None if the engine does not start. The log says why."""
    import vllm

    try:
        llm = vllm.LLM(**_arguments(job))
    except Exception:
        if job.engine_args.get("nnodes"):  # the other nodes would wait for ever
            raise
        traceback.print_exc()
        return None
    try:
        llm.collective_rpc("brevitas_start_recording")
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=job.new_tokens,
            ignore_eos=True,
            detokenize=False,
            logprobs=job.top_tokens,
            logit_bias=dict.fromkeys(job.banned_tokens, -100.0),
        )
        outputs = llm.generate(list(map(_prompt, job.requests)), sampling, use_tqdm=False)
        recordings: list[bytes] = llm.collective_rpc("brevitas_take_recording")
    finally:
        llm.llm_engine.engine_core.shutdown()
    answers = [output.outputs[0] for output in outputs]
    top_tokens = [[set(top or ()) for top in answer.logprobs or ()] for answer in answers]
    return JobResult([list(answer.token_ids) for answer in answers], recordings, top_tokens)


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


def main(requests: "Connection[Any, Any]", answers: "Connection[Any, Any]") -> None:
    """Any exception ends this process. The caller then reads the cause from the log."""
    platform = find_platform()
    if platform.devices is None:
        _import_before_forking()
    answers.send(platform)
    while True:
        job: Job = requests.recv()
        # vLLM collects garbage at each start, which takes seconds over all that has been imported.
        gc.freeze()
        with temporary_environment(job.environment):
            if job.engine_args.get("node_rank"):
                _follow(job, requests, answers)
            else:
                answers.send(_run(job))


if __name__ == "__main__":
    try:
        main(*(Connection(int(pipe)) for pipe in sys.argv[1:]))
    except Exception:
        traceback.print_exc()
    # Python's own exit would wait for workers that may hang.
    os._exit(1)
