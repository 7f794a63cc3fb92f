"""Kernels that pass the probe are timed once, and the fastest one serves."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from brevitas_vllm.kernels import choice, timing
from tests.support.kernels.candidates import Family, Sound
from tests.support.kernels.layers import A8, CASES, Layer


@pytest.mark.parametrize(("repacked", "chosen"), [(2, "few/few/many"), (0.9, "repacked")])
def test_kernels_that_pass_are_timed_once(monkeypatch, tmp_path, repacked, chosen):
    seconds = {"few": [1, 1, 9], "many": [5, 2, 1], "repacked": [repacked] * 3, "cpu_w8a8": [3] * 3}
    logged, case = [], CASES["w8a8"]
    monkeypatch.setattr(choice._logger, "info", lambda text, *args: logged.append(text % args))
    monkeypatch.setattr(timing, "_measure", lambda kind, *_: seconds.pop(kind.name))
    monkeypatch.setattr(choice, "kernels", lambda: (Family, *choice._BUILT_IN))
    layer = Layer((), case, torch.float32)
    # The second round is another engine's, and would find no times left to measure.
    for _ in range(2):
        monkeypatch.setattr(choice, "_fastest", {})
        layer.kernels = [choice.choose_kernel(layer.packed, case.input, tmp_path / "times")]
        assert layer.kernels[0].name == chosen
    assert "by size class: GoodForFew 1000000.0/1000000.0/9000000.0" in logged[0]
    for tokens in 1, 65:
        layer.check(layer.random_input(tokens))


def test_on_a_simulated_gpu_the_time_is_that_of_a_graph_s_replay(monkeypatch):
    """A call costs the host 100 microseconds, and the device 5. A replay costs only the latter."""
    events, costs = [], []

    def call():
        events.append("call")
        costs.append(0.105)

    def do_bench(timed, **_):
        costs.clear()
        timed()
        return sum(costs)

    graph = SimpleNamespace(
        capture_begin=lambda **_: events.append("begin"),
        capture_end=lambda: events.append("end"),
        replay=lambda: costs.append(0.005),
    )
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    monkeypatch.setattr("triton.testing.do_bench", do_bench)
    monkeypatch.setattr(timing, "_capture_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    assert timing.seconds(call, torch.device("cuda", 0)) == pytest.approx(5e-6)
    assert events == ["call", "begin", "call", "end"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("not while capturing")])
def test_a_kernel_that_cannot_be_timed_loses_but_is_timed_again(tmp_path, error):
    class Greedy(Sound):
        def forward(self, x, bias):
            raise error

    weight = Layer((), CASES["w8a8"], torch.float32).packed
    assert set(timing.fastest(timing.times_of([Greedy, Sound], weight, A8, None, tmp_path))) == {
        Sound
    }
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_of_times_is_replaced(tmp_path):
    arguments = [Sound], Layer((), CASES["w8a8"], torch.float32).packed, A8, None, tmp_path
    timing.times_of(*arguments)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    times = timing.times_of(*arguments)
    assert times == timing.times_of(*arguments)
    assert len(times[Sound]) == 3
