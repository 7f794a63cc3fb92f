"""`vllm serve` that starts in fewer CPU-seconds on a CPU. What it computes is the same."""

import gc
import time
from functools import partial

if __name__ == "__main__":
    gc.disable()
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    # The engine and its workers are forked from this process, and so import these only once.
    from brevitas_vllm.plugin import embedding, experts, linear, model_loader  # noqa: F401
    from brevitas_vllm.reference_platform import worker  # noqa: F401

    # A process that waits for a message would spin, on a core that a worker needs.
    shm_broadcast.sched_yield = partial(time.sleep, 0.001)
    # To inspect a class of model, vLLM would otherwise import itself again in a new process.
    registry._run_in_subprocess = lambda function: function()
    gc.freeze()
    gc.enable()
    main()
