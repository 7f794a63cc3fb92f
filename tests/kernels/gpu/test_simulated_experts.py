"""Grouped experts on a simulated `cuda:1`, and in a simulated CUDA graph. This also needs vLLM."""

from dataclasses import replace
from functools import partial

import pytest

from tests.kernels.gpu.test_simulated_device import ROWS, device, pytestmark  # noqa: F401

# isort: split
from brevitas_vllm.kernels.gpu import launch
from brevitas_vllm.vllm_utils.observing import OBSERVER, observe_graphs
from brevitas_vllm_fixtures.quantized_scales import QUANTIZED_SCALES
from tests.support.kernels.experts import Experts
from tests.support.simulated.device import GPU, is_on_gpu

SMOOTH_WEIGHTS = replace(ROWS["w4a16"], before=ROWS["smoothquant"].before)
EXPERT_ROWS = ROWS | QUANTIZED_SCALES | {"smooth-weights": SMOOTH_WEIGHTS}


@pytest.mark.parametrize(
    ("row", "launches"),
    [
        *(("w4a16", 5), ("w8a8", 7), ("mxfp4", 7), ("w8a8-static-asym", 12)),
        *(("rotation", 9), ("smooth-weights", 13), ("smoothquant", 16), ("rotation-smooth", 19)),
        *(("e4m3-weight-scales", 5), ("calibrated-global-scale", 12)),
    ],
)
@pytest.mark.full(but=["w4a16-*", "w8a8-*"])
def test_experts_take_few_launches_and_never_wait_for_the_host(device, row, launches):  # noqa: F811
    experts = Experts(EXPERT_ROWS[row])
    with device:
        grouped = experts.grouped(GPU)
        inputs = [tensor.to(GPU) for tensor in experts.inputs([[0, 1]] * 3)]
        grouped(*inputs)
        device.syncs.clear()
        with device.counting():
            output = grouped(*inputs)
        assert is_on_gpu(output)
        assert device.syncs == []
        assert len(device.launches) == launches, device.launches
        assert "scaled_matmul" in device.launches or not row.startswith("w8a8")
        assert output.any()


@pytest.mark.parametrize(
    "row",
    ["rotation-smooth", "rotation", "expansion", "smoothquant", "smooth-weights", "e4m3-scales"],
)
@pytest.mark.full(but=["rotation-smooth"])
def test_a_replay_transforms_each_pair_as_its_expert_does(device, monkeypatch, row):  # noqa: F811
    # Importing this settles vLLM's platform, so it must follow the fixture that chooses one.
    from tests.support.simulated.graphs import SimulatedGraph

    class Graph(SimulatedGraph):
        pass

    def record(run, *given):
        graph.operators.append((run, given, {}, None))
        run(*given)

    observe_graphs(Graph)
    experts, graph = Experts(EXPERT_ROWS[row]), Graph()
    with device:
        grouped = experts.grouped(GPU)
        experts.trace(grouped)
        static = [tensor.to(GPU) for tensor in experts.inputs([[0, 3]] * 4)]
        grouped(*static)
        device.syncs.clear()
        monkeypatch.setattr(launch, "launch", partial(record, launch.launch))
        graph.capture_begin()
        try:
            output = grouped(*static)
        finally:
            graph.capture_end()
        assert device.syncs == []
    monkeypatch.setattr(OBSERVER, "active", True)
    # vLLM gives the id -1 to the rows that pad a graph.
    for ids in [[1, 2], [2, 0], [3, 1], [-1, -1]], [[2, 3], [0, 3], [0, 2], [2, 0]]:
        inputs = experts.inputs(ids)
        for tensor, values in zip(static, inputs, strict=True):
            tensor.copy_(values)
        graph.replay()
        experts.check(*inputs, output)
