"""Worker extensions for test_engine_features.py. A worker looks one up before it builds a model."""

import os
from types import SimpleNamespace

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from brevitas_vllm.recorder import Recorder


def count_distinct_calls(graph, _):
    """vLLM compiles a piece of the graph anew unless an earlier one has the same constants."""
    calls = [node for node in graph.graph.nodes if "brevitas_vllm" in str(node.target)]
    constants = {repr([x for x in node.args if isinstance(x, str | int)]) for node in calls}
    print(len(calls), "calls of ours,", len(constants), "distinct")
    return graph.forward


torch._dynamo.register_backend(count_distinct_calls, f"{__name__}.count_distinct_calls")


class RecordsNothing(Recorder):
    def brevitas_attach(self, recorder):
        """A pooling model has no logits to record."""


class WithAttentionWrapped(Recorder):
    def init_worker_extension(self):
        from vllm.model_executor.layers.attention.attention import Attention

        build = Attention.__init__
        Attention.__init__ = lambda self, *args, **kwargs: build(self, *args, **kwargs)
        Recorder.init_worker_extension(self)


class WithTritonsDefault(Recorder):
    def init_worker_extension(self):
        del os.environ["TRITON_F32_DEFAULT"]
        Recorder.init_worker_extension(self)


def after_init(owner, change):
    build = owner.__init__

    def build_and_change(self, *args, **kwargs):
        build(self, *args, **kwargs)
        change(self)

    owner.__init__ = build_and_change


class HasASecondStream(Recorder):
    def init_worker_extension(self):
        after_init(SharedExperts, lambda module: setattr(module, "_stream", "a stream"))
        Recorder.init_worker_extension(self)

    def brevitas_start_recording(self, *args):
        shared = (m for m in self.get_model().modules() if isinstance(m, SharedExperts))
        print("second streams:", [module._stream is not None for module in shared])
        Recorder.brevitas_start_recording(self, *args)


class LikeAscend(Recorder):
    """Its layers lack `has_bias`, have groups of their own, and replace vLLM's classes."""

    def init_worker_extension(self):
        def all_gather(x, dim):
            print("gathered over the layer's own group")
            return get_tp_group().all_gather(x, dim)

        def change(layer):
            del layer.has_bias
            layer.custom_op = SimpleNamespace(comm_group=SimpleNamespace(all_gather=all_gather))

        after_init(LinearBase, change)
        VocabParallelEmbedding.register_oot(type("Vendors", (VocabParallelEmbedding,), {}))
        Recorder.init_worker_extension(self)

    def brevitas_start_recording(self, *args):
        experts = self.get_model().model.layers[0].block_sparse_moe.experts.routed_experts
        assert experts.quant_method.has_bias is False
        Recorder.brevitas_start_recording(self, *args)
