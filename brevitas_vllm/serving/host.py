"""The process that starts engines for `engine.Engines`. It holds no model; its workers do."""

import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from ..lockstep.job import Job, Platform, Result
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


def _run(job: Job) -> Result:
    import vllm

    longest = max(map(len, job.prompts)) + job.new_tokens
    arguments: dict[str, Any] = {
        "dtype": job.dtype,
        "tensor_parallel_size": job.tp,
        # Worker processes even for one rank, so that no engine leaves state in this process.
        "distributed_executor_backend": "mp",
        "worker_extension_cls": f"{__package__}.recorder.Recorder",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": longest,
        "max_num_seqs": len(job.prompts),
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
        # Hooks record nothing in a compiled model.
        recorded = arguments["enforce_eager"]
        if recorded:
            llm.collective_rpc("brevitas_start_recording")
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=job.new_tokens, ignore_eos=True, detokenize=False
        )
        prompts = [vllm.TokensPrompt(prompt_token_ids=prompt) for prompt in job.prompts]
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        recordings: list[bytes] = llm.collective_rpc("brevitas_take_recording") if recorded else []
    finally:
        llm.llm_engine.engine_core.shutdown()
    return Result([list(output.outputs[0].token_ids) for output in outputs], recordings)


def main(connection: "Connection[Any, Any]") -> None:
    try:
        connection.send(find_platform())
        while True:
            connection.send(_run(connection.recv()))
    except EOFError:
        return
    except Exception:
        # A failed start can leave vLLM in any state, so this process ends. The log says why.
        traceback.print_exc()
        connection.send(None)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
