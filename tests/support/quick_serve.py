"""`vllm serve` that starts in a few CPU-seconds, for tiny models. What it computes is the same.

This imports neither vLLM nor the plugin until it runs, so that a mutant can take their place.
"""

import gc
import os
import sys
import time
from functools import partial

# These take most of a start. Servers are forked from a process that has imported them once.
PRELOADED = [
    *("torch._inductor.compile_fx", "transformers.modeling_utils", "transformers.processing_utils"),
    *("aiohttp", "fastapi", "mcp", "numba", "openai", "scipy.signal", "xgrammar"),
]


def serve(arguments, environment, log, packages):
    """The body of the server's process. Its output goes to the file `log`, if there is one."""
    gc.disable()
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:0] = ["vllm", "serve", *arguments], [packages] if packages else []
    if log:
        file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(file, 1)
        os.dup2(file, 2)

    import torch
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    # The engine and its workers are forked from this process, and so import these only once.
    from brevitas_vllm.plugin import embedding, experts, linear  # noqa: F401
    from brevitas_vllm.plugin.loading import model_loader  # noqa: F401
    from brevitas_vllm.reference_platform import worker  # noqa: F401

    torch.set_num_threads(1)
    # vLLM would spawn its workers to protect CUDA, which the reference platform never uses.
    system_utils.cuda_is_in_bad_fork = lambda: False
    # A process that waits for a message would spin, on a core that a worker needs.
    shm_broadcast.sched_yield = partial(time.sleep, 0.001)
    # To inspect a class of model, vLLM would otherwise import itself again in a new process.
    registry._run_in_subprocess = lambda function: function()
    # Each collection of garbage would otherwise walk all that has been imported.
    gc.unfreeze = lambda: None
    gc.freeze()
    gc.enable()
    main()
