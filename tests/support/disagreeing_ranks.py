"""Worker extensions whose ranks measure or find different things, as the devices of a node may."""

import hashlib
import os

import torch
from vllm.distributed import get_tp_group

from brevitas_vllm.kernels import choice, timing
from brevitas_vllm.kernels.base import KernelFamily
from brevitas_vllm.kernels.portable import Portable
from brevitas_vllm.plugin import experts
from brevitas_vllm.plugin.attention import cache_choice
from brevitas_vllm.recorder import Recorder

# Which ranks disagree with the others: 0 for the even ones, 1 for the odd ones, 2 for none.
ODD_ONE = "TESTS_DISAGREEING_RANK"


def disagrees():
    return torch.distributed.get_rank() % 2 == int(os.environ[ODD_ONE])


def compile_key(worker):
    return hashlib.sha256(repr(worker.vllm_config.compile_factors()).encode()).hexdigest()


def print_graph(graph, _):
    print("graph:", hashlib.sha256(graph.print_readable(False).encode()).hexdigest())
    return graph.forward


torch._dynamo.register_backend(print_graph, f"{__name__}.print_graph")


class Left(Portable):
    name = "left"


class Right(Portable):
    name = "right"


class Pair(KernelFamily):
    name = "pair"

    @staticmethod
    def variants(weight, input_spec, grouping):
        return [] if grouping else [Left, Right]


class InTimes(Recorder):
    def init_worker_extension(self):
        choice.kernels = lambda: (Pair, Portable)
        # As on several machines, no rank can read the times that another has saved.
        own = str(self.rank)
        choice.times_of = lambda *given: timing.times_of(*given[:-1], given[-1] / own)
        timing._measure = lambda kind, *_: [1.0 if (kind is Left) == disagrees() else 2.0] * 3
        Recorder.init_worker_extension(self)


class InTheCacheProbe(Recorder):
    def init_worker_extension(self):
        probe = cache_choice.cache_fault
        cache_choice.cache_fault = lambda *x: "it ran out of memory" if disagrees() else probe(*x)
        Recorder.init_worker_extension(self)


class InGroupingExperts(Recorder):
    """One rank gets something for its experts that stands for a grouped kernel, and cannot run."""

    def init_worker_extension(self):
        experts.group_experts = lambda *_: get_tp_group().is_first_rank or None
        Recorder.init_worker_extension(self)
