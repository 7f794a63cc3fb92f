"""Compiles a launch for a GPU that need not be here, and reads the inner loop of the binary."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import networkx
import triton
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

MATRIX = re.compile(r"\w*MMA|v_mfma")
_JUMP = re.compile(r"(?:BRA|s_c?branch).*?(\.L\w+)")
_ENDS = "BRA", "EXIT", "s_branch", "s_endpgm"


@dataclass
class Binary:
    shared_memory: int
    spilled_bytes: int
    registers: int  # of each thread
    text: str  # PTX or AMDGCN
    loops: list[list[str]]  # the opcodes of each loop that multiplies matrices


def _tool(tool, cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def matrix_loops(listing):
    """A loop is a strongly connected part of the control flow, wherever its blocks lie."""
    opcodes, labels, jumps, flow = [], {}, [], networkx.DiGraph()
    for line in listing.splitlines():
        line = re.sub(r"/\*.*?\*/|//.*|;.*", "", line).strip()
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"(@\S+\s+)?([A-Za-z][\w.]*)(?!\S)(.*)", line):
            predicate, opcode, operands = instruction.groups()
            if opcode not in _ENDS or predicate or "," in operands:
                flow.add_edge(len(opcodes), len(opcodes) + 1)
            if jump := _JUMP.search(line):
                jumps.append((len(opcodes), jump[1]))
            # NVIDIA's assembler inserts loads that never run, as delays.
            opcodes.append("NOP" if (predicate or "").startswith("@!PT") else opcode)
    flow.add_edges_from((source, labels[label]) for source, label in jumps)
    parts = (part for part in networkx.strongly_connected_components(flow) if len(part) > 1)
    loops = ([opcodes[at] for at in sorted(part)] for part in parts)
    return [loop for loop in loops if any(map(MATRIX.match, loop))]


def compile_launch(function, arguments, target):
    """Triton's own binder specializes the arguments, so this is the binary that a launch gets."""
    backend = make_backend(target)
    binder = create_function_from_signature(function.signature, function.params, backend)
    options, *source = function._pack_args(backend, arguments, *binder(**arguments))
    compiled = triton.compile(ASTSource(function, *source), target, vars(options))
    if target.backend == "hip":
        text = listing = compiled.asm["amdgcn"]
        spilled = re.search(r"\.private_segment_fixed_size: (\d+)", text)[1]
        registers = re.search(r"\.vgpr_count: +(\d+)", text)[1]
    else:
        text, listing = compiled.asm["ptx"], _tool("nvdisasm", compiled.asm["cubin"], "-c")
        usage = _tool("cuobjdump", compiled.asm["cubin"], "--dump-resource-usage")
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    sizes = compiled.metadata.shared, int(spilled), int(registers)
    return Binary(*sizes, text, matrix_loops(listing))
