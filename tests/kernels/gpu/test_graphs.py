"""Our kernels and the recorder's buffers in real CUDA graphs, and on two streams at once."""

import math
from dataclasses import replace

import pytest
import torch

from brevitas_vllm.kernels.experts import multiply_pairs
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.experts import combine, expert_map, route, silu_and_mul
from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.timing import times_of
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation
from brevitas_vllm.vllm_utils.observing import OBSERVER, observe, observe_graphs
from tests.support.kernels.layers import Layer
from tests.support.kernels.targets import FORMATS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
HIDDEN, INNER, EXPERTS, TOP_K = 1024, 2048, 4, 2


def linear(name, rows, columns):
    """A layer with its fused quantizer, as the plugin runs it."""
    case = replace(FORMATS[name], shard=Shard(columns))
    layer = Layer((TritonScaled, TritonDecode), case, torch.bfloat16, rows, scale=2.0**-10)
    kernel = layer.kernels[0]
    if not case.input:
        return lambda x, *routing: kernel(x, None, *routing)
    quantizer = TritonQuantizer(case.input, case.shard, None)
    quantizer.with_values = not kernel.takes_codes
    scale = None if case.input.dynamic else torch.tensor(0.05, dtype=torch.bfloat16)
    return lambda x, *routing: kernel(quantizer(x, scale, None), None, *routing)


def block(name, experts=1):
    """An MLP behind a rotation. In a block of experts, each also has its own multipliers."""
    rotate = TritonHadamard(Rotation(32), torch.ones(1, 1, dtype=torch.bfloat16))
    up, down = linear(name, experts * 2 * INNER, HIDDEN), linear(name, experts * HIDDEN, INNER)
    local_ids = expert_map(range(experts), experts, torch.device("cuda"))
    first, second = (torch.rand(experts + 1, width).bfloat16() + 0.5 for width in (HIDDEN, INNER))

    def forward(x):
        if experts == 1:
            return down(silu_and_mul(up(rotate(x))))
        weights, ids = x[:, :experts].float().softmax(1).topk(TOP_K)
        routing, _ = route(ids, local_ids, experts)
        hidden = silu_and_mul(up(multiply_pairs(rotate(x), first, routing), routing))
        output = down(multiply_pairs(rotate(hidden), second, routing), routing)
        return combine(output, weights, routing)

    return forward


def captured(function, x, graph_class=torch.cuda.CUDAGraph):
    function(x)  # A graph cannot capture compilation.
    with torch.cuda.graph(graph := graph_class()):
        output = function(x)
    return graph, output


@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize("experts", [1, EXPERTS])
@pytest.mark.parametrize("name", ["w4a16", "w8a8", "fp8", "mxfp4"])
def test_each_replay_of_a_block_gives_the_bits_of_an_eager_call(name, experts, tokens):
    forward, x = block(name, experts), torch.randn(tokens, HIDDEN).bfloat16()
    graph, output = captured(forward, x)
    for _ in range(50):
        x.normal_()
        output.fill_(torch.nan)
        graph.replay()
        assert output.abs().amax(1).min() > 0
        assert torch.equal(output, forward(x))


def test_a_replay_multiplies_each_pair_by_the_factors_of_its_new_expert():
    local_ids = expert_map(range(EXPERTS), EXPERTS, torch.device("cuda"))
    x, factors = torch.randn(40, HIDDEN).bfloat16(), torch.rand(EXPERTS + 1, HIDDEN).bfloat16()
    ids = torch.zeros(len(x), TOP_K, dtype=torch.int32)
    graph, output = captured(
        lambda x: multiply_pairs(x, factors, route(ids, local_ids, EXPERTS)[0]), x
    )
    for _ in range(5):
        ids.random_(EXPERTS)
        graph.replay()
        assert torch.equal(output, x.repeat_interleave(TOP_K, 0) * factors[ids.flatten()])


@pytest.mark.parametrize("name", ["w4a16", "w8a8"])
def test_two_streams_do_not_disturb_each_others_splits(name):
    layers, x = [linear(name, 512, 8192) for _ in range(2)], torch.randn(3, 8192).bfloat16()
    expected = [layer(x) for layer in layers]
    graphs = [
        captured(lambda x, layer=layer: [layer(x) for _ in range(100)], x) for layer in layers
    ]
    torch.cuda.synchronize()
    for graph, _ in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for (_, outputs), own in zip(graphs, expected, strict=True):
        assert all(torch.equal(output, own) for output in outputs)


def test_the_recorder_sees_each_replay_of_graphs_that_share_its_buffers(monkeypatch):
    class Graph(torch.cuda.CUDAGraph):
        pass

    def observed(x):
        hidden = forward(x)
        observe(lambda *values: seen.append(values), x, hidden)
        return hidden.zero_()  # The next op may overwrite a value, long before the replay ends.

    observe_graphs(Graph)
    forward, seen = block("w8a8"), []
    inputs = [torch.randn(tokens, HIDDEN).bfloat16() for tokens in (64, 8, 128)]
    graphs = [captured(observed, x, Graph)[0] for x in inputs]
    assert seen == []
    monkeypatch.setattr(OBSERVER, "active", True)
    for graph, x in 2 * list(zip(graphs, inputs, strict=True)):
        x.normal_()
        graph.replay()
        seen_x, seen_hidden = seen.pop()
        assert torch.equal(seen_x, x.cpu())
        assert torch.equal(seen_hidden, forward(x).cpu())


class WaitsForTheHost(TritonDecode):
    def forward(self, x, bias, routing=None):
        x.sum().item()
        return super().forward(x, bias, routing)


def test_a_kernel_that_no_graph_can_capture_loses_and_leaves_the_gpu_usable():
    weight = Layer((), replace(FORMATS["w4a16"], shard=Shard(HIDDEN)), torch.bfloat16, INNER).packed
    times = times_of((WaitsForTheHost, TritonDecode), weight, None, None, None)
    assert times[WaitsForTheHost] == [math.inf] * 3
    assert all(0 < seconds < math.inf for seconds in times[TritonDecode])
    # As the last to be timed, it is followed by no capture that would reset torch's state.
    times_of((WaitsForTheHost,), weight, None, None, None)
    assert not torch.equal(torch.randn(8), torch.randn(8))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 30, dtype=torch.uint8)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before
