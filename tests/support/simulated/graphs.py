"""Worker extensions that run each MLP in a simulated CUDA graph, on a CPU.

As on a GPU, a replay repeats the captured operators on the same memory, and runs none of the
model's Python. Batches are padded to a few sizes, here with NaN.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from brevitas_vllm.recorder import Recorder
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm.vllm_utils.observing import observe_graphs


class SimulatedGraph(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        # `to` and `reshape` count as views, also where they have had to copy.
        if not operator.is_view or not torch._C._is_alias_of(tree_leaves(result)[0], args[0]):
            self.operators.append((operator, args, kwargs or {}, result))
        return result

    def capture_begin(self):
        self.operators = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for operator, args, kwargs, result in self.operators:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def in_graphs(forward, rows_copied):
    graphs = {}

    def replay(batch):
        x = batch.flatten(0, -2)
        size = 1 << len(x).bit_length()
        if size not in graphs:
            graph, static = SimulatedGraph(), x.new_ones(size, x.shape[1])
            is_padding, mode = torch.ones(size, dtype=torch.bool), CUDAGraphMode.PIECEWISE
            context = get_forward_context()
            with replaced_attributes(context, is_padding=is_padding, cudagraph_runtime_mode=mode):
                graph.capture_begin()
                try:
                    graphs[size] = graph, static, is_padding, forward(static)
                finally:
                    graph.capture_end()
        graph, static, is_padding, output = graphs[size]
        is_padding.copy_(torch.arange(size) >= len(x))
        static[:rows_copied][: len(x)] = x[:rows_copied]
        static[len(x) :] = torch.nan
        graph.replay()
        return output[: len(x)].clone().view_as(batch)

    return replay


class InGraphs(Recorder):
    brevitas_rows_copied = None

    def brevitas_attach(self, recorder):
        Recorder.brevitas_attach(self, recorder)
        observe_graphs(SimulatedGraph)
        for block in self.get_model().model.layers:
            block.mlp.forward = in_graphs(block.mlp.forward, self.brevitas_rows_copied)


class InGraphsWithStaleRows(InGraphs):
    brevitas_rows_copied = 15
