"""What the interpreter cannot show: that the programs compile, and to which instructions."""

import re

import pytest

from tests.support.kernels.assembly import matrix_loops
from tests.support.kernels.ceilings import binaries, misses
from tests.support.kernels.targets import GPUS, IN_CI

# Approximate on a GPU, or rounded once where Brevitas rounds twice.
INEXACT = r"div\.(full|approx)|(rcp|lg2|ex2)\.approx|fma\.|.*\.ftz|v_(log|exp)_f32"


@pytest.mark.parametrize("target", GPUS)
def test_the_binaries_meet_the_ceilings(target):
    from brevitas_vllm.kernels.gpu import programs

    compiled = binaries(target)
    assert {binary["program"] for binary in compiled} == set(programs.__all__)
    assert sum("format" in binary for binary in compiled) == sum(map(len, IN_CI.values()))
    for binary in compiled:
        assert misses(binary, target) == [], (binary["program"], binary.get("format"))
        if binary["program"] == "quantize":
            assert ("div.rn.f32" if GPUS[target].has_ptx else "v_div_fixup_f32") in binary["text"]
            assert [word for word in binary["text"] if re.match(INEXACT, word)] == []


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"spilled_bytes": 8}, ["no spills"]),
        ({"shared_memory": 228 << 10}, ["shared memory", "bytes in flight"]),
        ({"loops": [["HGMMA"] * 513]}, ["instructions"]),
        ({"loops": [["HGMMA", "STS.128"]]}, ["no shared stores"]),
        ({"loops": [["HGMMA"] + ["LDG.E.U16"] * 17]}, ["scale loads"]),
        ({"programs": 64}, ["bytes in flight"]),
        ({"format": "w8a8", "tokens": 2048}, ["8-bit products"]),
    ],
)
def test_each_ceiling_can_be_missed(change, missed):
    binary = {"format": "w4a16", "tokens": 1, "programs": 256, "loops": [["HGMMA"] * 512]}
    binary |= {"block_rows": 64, "block_columns": 256, "num_warps": 4, "num_stages": 4}
    binary |= {"spilled_bytes": 0, "shared_memory": 50 << 10, "registers": 80}
    assert misses(binary | change, "sm_90") == missed


def test_a_loop_includes_blocks_that_lie_outside_it():
    listing = ["S2R R0", ".L_1:", "HMMA R1", "@P0 BRA `(.L_3)", ".L_2:", "@P1 BRA `(.L_1)", "EXIT"]
    listing += [".L_3:", "I2F R2", "BRA `(.L_2)"]
    assert matrix_loops("\n".join(listing)) == [["HMMA", "BRA", "BRA", "I2F", "BRA"]]
