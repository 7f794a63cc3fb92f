"""The process that starts engines for `engine.Engines`. It holds no model; its workers do."""

import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ..format.reader import read_json
from ..lockstep.images import has_processor
from ..lockstep.job import Job, Platform, Request, Result
from ..reference_platform import VARIABLE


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

    from . import claims, experts, linear, recorder  # noqa: F401

    # vLLM would import itself again in another process, for each new class of model.
    registry._run_in_subprocess = lambda fn: fn()
    # And it would walk all that for garbage, in each process, whenever an engine starts or ends.
    gc.unfreeze = lambda: None


def _prompt(request: Request) -> Any:
    if image := request.image:
        return {"prompt_token_ids": image.prompt, "multi_modal_data": {"image": image.pixels}}
    return {"prompt_token_ids": request.tokens}


def _run(job: Job) -> Result:
    import vllm

    longest = max(len(request.tokens) for request in job.requests) + job.new_tokens
    # With a processor, `vllm serve` would load the vision tower too. mllama's has none left.
    takes_images = has_processor(Path(job.folder)) and "vision_config" in read_json(
        Path(job.folder, "config.json")
    )
    arguments: dict[str, Any] = {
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
    # vLLM collects garbage at each start, which takes seconds over all that has been imported.
    gc.freeze()
    llm = vllm.LLM(job.folder, **arguments)
    try:
        llm.collective_rpc("brevitas_start_recording")
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=job.new_tokens,
            ignore_eos=True,
            detokenize=False,
            logit_bias=dict.fromkeys(job.banned_tokens, -100.0),
        )
        outputs = llm.generate(list(map(_prompt, job.requests)), sampling, use_tqdm=False)
        recordings: list[bytes] = llm.collective_rpc("brevitas_take_recording")
    finally:
        llm.llm_engine.engine_core.shutdown()
    return Result([list(output.outputs[0].token_ids) for output in outputs], recordings)


def main(connection: "Connection[Any, Any]") -> None:
    try:
        platform = find_platform()
        if platform.devices is None:
            _import_before_forking()
        connection.send(platform)
        while True:
            job: Job = connection.recv()
            with patch.dict(os.environ, job.environment):
                connection.send(_run(job))
    except EOFError:
        return
    except Exception:
        # A failed start can leave vLLM in any state, so this process ends. The log says why.
        traceback.print_exc()
        connection.send(None)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
