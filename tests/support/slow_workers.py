"""Workers that are slow but sound, that hang, or that leak a token. `TROUBLE` says which."""

import os
import sys
import time

import torch

from brevitas_vllm.recorder import Recorder
from brevitas_vllm.recorder.base import wrap_method

# The tests' timeout is shorter than a slow phase, and longer than any one pause in it.
TIMEOUT, _PAUSES, _PAUSE = 3, 9, 0.5


def _slow_load(load, *args, **kwargs):
    for _ in range(_PAUSES):
        time.sleep(_PAUSE)
        torch.ones(1)
    return load(*args, **kwargs)


def _slow_step(execute, *args, **kwargs):
    time.sleep(_PAUSE)
    return execute(*args, **kwargs)


def _spin_and_log(*_, **__):
    while True:
        print("still waiting for a peer", file=sys.stderr, flush=True)
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline:
            pass


class Troubled(Recorder):
    def init_worker_extension(self):
        def leak(*_):
            print(f"fetching with {self.model_config.hf_token}", file=sys.stderr, flush=True)
            os._exit(3)

        trouble = os.environ["TROUBLE"]
        if trouble == "slow":
            wrap_method(self, "load_model", _slow_load)
            wrap_method(self, "execute_model", _slow_step)
        else:
            wrap_method(
                self, "brevitas_start_recording", _spin_and_log if trouble == "hung" else leak
            )
        Recorder.init_worker_extension(self)
