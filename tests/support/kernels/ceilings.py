"""`python -m tests.support.kernels.ceilings`: holds all formats to the ceilings, in a table.

The tests do the same for the formats in `IN_CI`. docs/kernels.md has the ceilings.
"""

import json
import os
import re
import subprocess
import sys

from tests.support import ROOT
from tests.support.kernels.assembly import MATRIX
from tests.support.kernels.targets import FORMATS, GPUS, SIZE

_BYTE_MATRIX = re.compile(r"IG?MMA|QG?MMA|UTC[IQ]MMA|v_mfma_\w+_(i8|fp8)$")
_IN_FLIGHT = 16 << 10


def binaries(target, *options):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"{__package__}.compile", target, *options]
    printed = subprocess.check_output(command, env=environment, cwd=ROOT)
    return list(map(json.loads, printed.splitlines()))


def _threads(binary, gpu):
    return binary["num_warps"] * (32 if gpu.has_ptx else 64)


def per_weight(binary, gpu, pattern=""):
    """How many of the inner loop's instructions match, for each weight that a thread takes."""
    count = sum(bool(re.match(pattern, opcode)) for opcode in max(binary["loops"], key=len))
    return count * _threads(binary, gpu) / (binary["block_rows"] * binary["block_columns"])


def bytes_in_flight(binary, gpu):
    """The weights in all stages but the one in use, of the programs that an SM holds at once."""
    register_file = 1 << (16 if gpu.has_ptx else 17)
    resident = min(
        binary["programs"] / gpu.sm_count,
        gpu.shared_memory // binary["shared_memory"],
        register_file // (binary["registers"] * _threads(binary, gpu)),
    )
    bits = FORMATS[binary["format"]].weight.element.bits
    stage = binary["block_rows"] * binary["block_columns"] * bits / 8
    return resident * (binary["num_stages"] - 1) * stage


def _most_instructions(case):
    element = case.weight.element
    if element.bits != 4 or (case.weight.zero_point and case.fractional):
        return 8
    return 4 if element.kind == "int" else 6


def misses(binary, target):
    """The ceilings that this binary does not meet."""
    gpu, case = GPUS[target], FORMATS.get(binary.get("format"))
    holds = {
        "no spills": binary["spilled_bytes"] == 0,
        "shared memory": binary["shared_memory"] <= gpu.shared_memory,
    }
    if case:
        holds["instructions"] = per_weight(binary, gpu) <= _most_instructions(case)
        if target == "sm_90":
            holds["no shared stores"] = per_weight(binary, gpu, "STS") == 0
            # Weights and inputs are read with LDSM or by the matrix instruction itself.
            holds["scale loads"] = per_weight(binary, gpu, r"LD[SG](\.|$)") <= 1 / 8
        is_bytes = case.input and case.input.element.bits == 8
        if is_bytes and (gpu.fp8 or case.input.element.kind == "int") and binary["tokens"] > 64:
            products = per_weight(binary, gpu, _BYTE_MATRIX), per_weight(binary, gpu, MATRIX)
            holds["8-bit products"] = products[0] == products[1] and binary["num_stages"] >= 3
        if binary["tokens"] <= 16:
            # One token reads two of eight experts. No more can be in flight than is read at all.
            rows = SIZE / (4 if "experts" in binary["format"] else 1)
            read = rows * case.shard.size * case.weight.element.bits / 8 / gpu.sm_count
            holds["bytes in flight"] = bytes_in_flight(binary, gpu) >= min(_IN_FLIGHT, read)
    return [name for name, held in holds.items() if not held]


def main():
    compiled = {target: binaries(target, "--full") for target in GPUS}
    print("| Format |", " | ".join(GPUS), "|\n" + "|---" * (len(GPUS) + 1) + "|")
    for name in FORMATS:
        cells = (
            " / ".join(f"{per_weight(b, GPUS[target]):.1f}" for b in own if b.get("format") == name)
            for target, own in compiled.items()
        )
        print(f"| {name} |", " | ".join(cells), "|")
    missed = [
        f"{target}, {binary.get('format', binary['program'])}, {binary.get('tokens')}: {name}"
        for target, own in compiled.items()
        for binary in own
        for name in misses(binary, target)
    ]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
