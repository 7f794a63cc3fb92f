"""`--bits`."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.inspection import inspect
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.quantization.solving.budget import Option, allocate, unit_of
from tests.support.solving import CALIBRATION, in_memory_and_on_disk, solved

OPTIONS = st.lists(
    st.builds(Option, st.integers(1, 30), st.integers(0, 99)), min_size=1, max_size=4
)


@given(st.lists(OPTIONS, min_size=1, max_size=4), st.integers(0, 60))
def test_the_choice_fits_and_is_within_one_step_of_the_best(units, spare):
    def totals(choice):
        return sum(each.size for each in choice), sum(each.error for each in choice)

    budget = spare + sum(min(each.size for each in own) for own in units)
    chosen = allocate({str(at): own for at, own in enumerate(units)}, budget)
    size, error = totals([own[chosen[str(at)]] for at, own in enumerate(units)])
    step = max(each.size for own in units for each in own)
    assert size <= budget
    assert all(error <= e for s, e in map(totals, product(*units)) if s <= budget - step)
    for at, own in enumerate(units):
        now = own[chosen[str(at)]]
        assert all(x.error >= now.error for x in own if size + x.size - now.size <= budget)


def quieten_the_first_mlp(model):
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-3


@pytest.mark.full
def test_bits_go_where_the_output_depends_on_them(tmp_path):
    _, model = in_memory_and_on_disk(tmp_path, "llama", change=quieten_the_first_mlp)
    export(solved(model, tmp_path, "w4a16", CALIBRATION, bits=4.5), tmp_path / "out")
    found = inspect(Checkpoint(tmp_path / "out"))
    assert 4.4 < found["bits_per_weight"] <= 4.5
    quiet, loud = (found["layers"][f"model.layers.{n}.mlp.up_proj"] for n in (0, 1))
    assert quiet["bits_per_weight"] < 3.5 < 4 < loud["bits_per_weight"]


@pytest.mark.full
@pytest.mark.parametrize(("bits", "calibration"), [(3.5, CALIBRATION), (8, None)])
def test_layers_that_one_kernel_serves_have_one_format(tmp_path, bits, calibration):
    _, model = in_memory_and_on_disk(tmp_path, "qwen2_moe")
    export(solved(model, tmp_path, "w4a16", calibration, bits=bits), tmp_path / "out")
    found = inspect(Checkpoint(tmp_path / "out"))
    assert bits - 0.2 < found["bits_per_weight"] <= bits
    pairs = {(unit_of(name), layer["scheme"]) for name, layer in found["layers"].items()}
    assert len(pairs) == len(dict(pairs)) < len(found["layers"]) / 2


def test_a_budget_that_the_scales_exceed_is_refused_before_any_work(tmp_path):
    _, model = in_memory_and_on_disk(tmp_path, "llama", torch.float32)
    with pytest.raises(RefusedError, match=r"--bits 2\.1 is too few.* at least 2\.15"):
        solved(model, tmp_path, "w4a16", CALIBRATION, bits=2.1)
    assert not any((tmp_path / "work").iterdir())
