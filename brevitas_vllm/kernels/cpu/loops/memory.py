"""Raw pointers for numba, whose arrays would cost more to compile and pass than the loops do."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

Decorator = Callable[[Callable[..., Any]], Any]
intrinsic: Decorator = extending.intrinsic(prefer_literal=True)


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """Casts an integer address to a pointer to `kind`, which can be indexed."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(types.int64, kind), emit


@intrinsic
def on_stack(typing: Any, size: Any) -> Any:
    """The address of a constant number of bytes, which begin a cache line and hold anything."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        # numba's own helper would store zeros, and LLVM compiles that store byte by byte.
        with b.goto_entry_block():
            slot = b.alloca(ir.IntType(8), size.literal_value)
        slot.align = 64
        return b.ptrtoint(slot, ir.IntType(64))

    return types.int64(size), emit


@intrinsic
def reinterpret(typing: Any, value: Any, kind: Any) -> Any:
    """The same bits as another type."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return kind.dtype(value, kind), emit


@intrinsic
def read_record(typing: Any, address: Any, record: Any) -> Any:
    """The int64s at `address`, as a named tuple of the class `record`."""
    named = record.instance_class

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        layout = context.get_value_type(signature.return_type)
        return b.load(b.inttoptr(arguments[0], layout.as_pointer()))

    return types.NamedUniTuple(types.int64, len(named._fields), named)(types.int64, record), emit


@intrinsic
def fetch_add(typing: Any, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.atomic_rmw("add", *arguments, "acq_rel")

    return types.int64(counter, types.int64), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls the loop at `address` with a tuple of int64s."""

    def emit(context: Any, b: Any, signature: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        b.call(b.inttoptr(given[0], kind.as_pointer()), cgutils.unpack_tuple(b, given[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
