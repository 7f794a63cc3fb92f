"""What the benchmarks of whole engines check and report. No engine runs here."""

import math
from dataclasses import replace

import pytest

from benchmarks import tables
from benchmarks.cases import SCHEMES, random_weight
from benchmarks.changes import changes
from benchmarks.history import Run, Subject, Timing
from benchmarks.llama_cpp import tensor_shapes
from benchmarks.models import MODELS
from benchmarks.served import check_memory
from brevitas_vllm.numerics.linear import StoredLayer

# As transformers counts them in the real models.
PARAMETERS = {"smollm2": 134_515_008, "llama_1b": 1_235_814_400, "granite_moe": 1_334_628_352}


@pytest.mark.parametrize("model", MODELS)
def test_a_shape_has_the_parameters_of_its_real_model(model):
    assert sum(map(math.prod, tensor_shapes(MODELS[model]).values())) == PARAMETERS[model]


def test_an_engine_may_hold_less_than_the_checkpoint_but_not_less_than_the_codes():
    weight = random_weight(SCHEMES["w4a16"].weight, 64, 256)
    parts = {f"weight_{name}": getattr(weight, name) for name in ("packed", "scale", "zero_point")}
    stored = [StoredLayer(SCHEMES["w4a16"], 256, parts)]
    codes, scales = weight.packed.nbytes, weight.scale.nbytes
    # Marlin keeps a zero-point in 4 bits.
    check_memory(codes + scales + weight.zero_point.numel() // 2, stored)
    for held in codes - 1, 2 * codes:
        with pytest.raises(AssertionError, match=f"it holds {held} bytes"):
            check_memory(held, stored)


def run_of(*rows):
    """Each row has a kind, a scheme, the requests, and the seconds beside 1 for bf16."""
    timings = {}
    for kind, scheme, requests, seconds in rows:
        settings = {"requests": requests, "threads": "one"}
        subject = Subject(kind, scheme, "smollm2", settings=settings)
        timing = Timing(subject, [seconds] * 5, [1] * 5, "bf16", ours=kind == "decode")
        timings[f"{kind}[{scheme}-{requests}]"] = timing
    return Run("hardware", {}, "", timings)


RUN = run_of(
    ("decode", "w8a8", 1, 0.5),
    ("decode", "w4a16", 1, 0.5),
    ("decode", "w4a16", 16, 0.5),
    ("llama_cpp_decode", "Q4_0", 1, 0.9),
    ("llama_cpp_decode", "Q8_0", 1, 0.45),
    ("llama_cpp_decode", "Q4_0", 16, 1.5),
)


def test_an_engine_is_set_beside_the_fastest_format_of_llama_cpp_for_the_same_work():
    assert [line.partition("bf16")[2].strip() for line in tables.speeds(RUN)][:3] == [
        "0.90 of llama.cpp's Q8_0, which is not exact; target 0.8: met",
        "0.90 of llama.cpp's Q8_0, which is not exact; target 1: MISSED",
        "3.00 of llama.cpp's Q4_0, which is not exact",
    ]


def test_a_machine_without_llama_cpp_has_no_regression():
    ours = {case: timing for case, timing in RUN.timings.items() if timing.ours}
    found = changes(RUN, replace(RUN, timings=ours), ())
    assert [change.is_regression for change in found] == [False] * 3
