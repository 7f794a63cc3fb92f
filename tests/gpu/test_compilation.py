"""What the interpreter cannot show: that the programs compile, and to which instructions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Shared memory for one block; matrix instructions; and the instruction that ends an exact division.
TARGETS = {
    "sm_80": (163 << 10, "mma.sync", "div.rn.f32"),
    "sm_90": (227 << 10, "w?g?mma", "div.rn.f32"),
    "gfx942": (64 << 10, "v_mfma", "v_div_fixup_f32"),
}
# Approximate on a GPU, or rounded once where Brevitas rounds twice.
INEXACT = r"div\.(full|approx)|(rcp|lg2|ex2)\.approx|fma\.|.*\.ftz|v_(log|exp)_f32"


@pytest.mark.parametrize("target", TARGETS)
def test_the_programs_compile(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"{__package__}.compile", target]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = list(map(json.loads, done.stdout.splitlines()))
    names = {"quantize", "scaled_matmul", "decode_matmul", "hadamard"}
    assert {program for program, *_ in compiled} == names
    memory, matrix, division = TARGETS[target]
    for program, shared, words in compiled:
        assert shared <= memory, program
        needed = division if program == "quantize" else matrix
        assert any(re.match(needed, word) for word in words), program
        if program == "quantize":
            assert [word for word in words if re.match(INEXACT, word)] == []
