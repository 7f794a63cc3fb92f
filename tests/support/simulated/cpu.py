"""A simulated processor with AVX-512 VNNI, bf16 and AMX, so that any machine tests their loops.

The real loops are compiled for this machine, but each of those instructions calls a numpy model of
it. The models follow Intel's manual, except that they keep subnormals and sum in numpy's order.
"""

import ctypes
import os
import threading
import traceback

import llvmlite.binding
import numpy as np
import pytest
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

FEATURES = "+f16c,+avx512f,+avx512vnni,+avx512bf16"
AMX = ",+amx-bf16,+amx-int8"

ran = set()
# Each thread's registers, which exist only from `ldtilecfg` to `tilerelease`.
registers = {}


def _at(address, dtype, size=64):
    return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype)


def _floats(bits):
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _tile(number):
    return registers[threading.get_ident()][number]


def _rows(number, address, pitch):
    """Pairs each row of a register with its place in memory."""
    for index, row in enumerate(_tile(number)):
        yield row, _at(address + index * pitch, np.uint8, len(row))


def ldtilecfg(address):
    fields = _at(address, np.uint8)
    assert fields[0] == 1
    assert not any(reserved.any() for reserved in (fields[1:16], fields[32:48], fields[56:]))
    shapes = zip(fields[48:56], fields[16:32].view(np.uint16), strict=True)
    registers[threading.get_ident()] = [np.zeros(shape, np.uint8) for shape in shapes]


def tilerelease():
    del registers[threading.get_ident()]


def tileloadd64(*operands):
    for row, memory in _rows(*operands):
        row[:] = memory


def tilestored64(*operands):
    for row, memory in _rows(*operands):
        memory[:] = row


def _add_product(sums, left, right):
    sums += np.einsum("mki,kni->mn", *(m.reshape(len(m), 16, -1) for m in (left, right)))


def tdpbf16ps(sums, left, right):
    _add_product(_tile(sums).view(np.float32), _floats(_tile(left)), _floats(_tile(right)))


def tdpbsud(sums, signed, unsigned):
    operands = _tile(signed).view(np.int8), _tile(unsigned)
    _add_product(_tile(sums).view(np.int32), *(m.astype(np.int32) for m in operands))


def dpbf16ps(out, sums, left, right):
    products = _floats(_at(left, np.uint16)) * _floats(_at(right, np.uint16))
    _at(out, np.float32)[:] = _at(sums, np.float32) + products[1::2] + products[::2]


def vpdpbusd(out, sums, unsigned, signed):
    products = _at(unsigned, np.uint8).astype(np.int32) * _at(signed, np.int8)
    _at(out, np.int32)[:] = _at(sums, np.int32) + products.reshape(16, 4).sum(1)


def cvtne2ps2bf16(out, high, low):
    values = torch.from_numpy(np.concatenate([_at(low, np.float32), _at(high, np.float32)]))
    _at(out, np.int16)[:] = values.bfloat16().view(torch.int16).numpy()


def permvar(out, table, indices):
    _at(out, np.uint16)[:] = _at(table, np.uint16)[_at(indices, np.uint16) % 32]


_VECTOR_MODELS = {
    "avx512bf16.dpbf16ps.512": dpbf16ps,
    "avx512bf16.cvtne2ps2bf16.512": cvtne2ps2bf16,
    "avx512.vpdpbusd.512": vpdpbusd,
    "avx512.permvar.hi.512": permvar,
}
_AMX_MODELS = ldtilecfg, tilerelease, tileloadd64, tilestored64, tdpbf16ps, tdpbsud
MODELS = _VECTOR_MODELS | {m.__name__: m for m in _AMX_MODELS} | {"tileloaddt164": tileloadd64}


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
def _execute(instruction, count, *operands):
    try:
        name = list(MODELS)[instruction]
        ran.add(name)
        with np.errstate(all="ignore"):
            MODELS[name](*operands[:count])
    except Exception:
        # ctypes would print the exception and go on, where a processor would stop the program.
        traceback.print_exc()
        os._exit(1)


def _emit_call(b, name, result, *arguments):
    """Vectors are passed by their addresses, and the result's comes first."""
    i64, has_result = ir.IntType(64), result != ir.VoidType()
    out = [cgutils.alloca_once(b, result)] if has_result else []
    operands = out + [cgutils.alloca_once_value(b, a) if has_result else a for a in arguments]
    words = [(b.ptrtoint if o.type.is_pointer else b.zext)(o, i64) for o in operands]
    kind = ir.FunctionType(ir.VoidType(), [i64] * 6)
    head = i64(list(MODELS).index(name)), i64(len(words))
    execute = cgutils.get_or_insert_function(b.module, kind, "simulated_instruction")
    b.call(execute, [*head, *words, *[i64(0)] * (4 - len(words))])
    return b.load(out[0]) if has_result else None


def simulate(features):
    """Call this before the loops are imported, with a `NUMBA_CACHE_DIR` that nothing else uses."""
    codegen = cpu_target.target_context.codegen()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codegen, "magic_tuple", lambda: ("", "", features))
        patch.setattr(torch.cpu, "_init_amx", lambda: True)
        from brevitas_vllm.kernels.cpu.loops import vectors

    def call(b, name, *rest, real=vectors.call):
        own = name.removeprefix("llvm.x86.")
        return real(b, name, *rest) if own == name else _emit_call(b, own, *rest)

    vectors.call = call
    address = ctypes.cast(_execute, ctypes.c_void_p).value
    llvmlite.binding.add_symbol("simulated_instruction", address)
