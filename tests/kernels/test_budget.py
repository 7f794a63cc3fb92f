"""Probing kernels that compile for each shape must not hold up an engine's start."""

from collections import defaultdict
from itertools import count
from types import SimpleNamespace

import torch

from brevitas_vllm.kernels import budget, choice
from tests.support.kernels.candidates import Family, Sound
from tests.support.kernels.layers import CASES, Layer


def test_a_kernel_that_compiles_for_each_shape_is_probed_only_within_a_budget(
    monkeypatch, tmp_path
):
    class Compiling(Family):
        @staticmethod
        def variants(weight, input_spec, grouping):
            return [type("Humming", (Sound,), {"name": Family.name})]

    def rows_probed_in_an_engine(seconds_for_each, folder, forced=""):
        probed, clock = [], count(step=seconds_for_each)
        monkeypatch.setenv(choice.VARIABLE, forced)
        monkeypatch.setattr(choice, "_faults", {})
        monkeypatch.setattr(budget, "_spent", defaultdict(float))
        monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        monkeypatch.setattr(choice, "matmul_fault", lambda _, x, *__: probed.append(len(x.packed)))
        for rows in 8, 16, 24, 32:
            weight = Layer((), CASES["w8a16"], torch.float32, rows).packed
            kernel = choice.choose_kernel(weight, None, folder)
            assert kernel.name == (Family.name if rows in probed else "portable")
        return probed

    monkeypatch.setattr(choice, "kernels", lambda: (Compiling, choice.Portable))
    assert rows_probed_in_an_engine(40, tmp_path) == [8, 16]
    # The next engine finds the binaries compiled, and must still choose the same kernels.
    assert rows_probed_in_an_engine(1, tmp_path) == [8, 16]
    assert rows_probed_in_an_engine(1, None) == [8, 16, 24, 32]
    assert rows_probed_in_an_engine(40, tmp_path, Family.name) == [8, 16, 24, 32]
