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
def address_of(typing: Any, target: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(target), emit


@intrinsic
def zeros(typing: Any, count: Any, kind: Any) -> Any:
    """A constant number of zeros on the stack, cleared each time the call is reached."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        array = ir.ArrayType(context.get_value_type(kind.dtype), count.literal_value)
        slot = cgutils.alloca_once(b, array)
        cgutils.memset(b, slot, ir.IntType(64)(context.get_abi_sizeof(array)), 0)
        return b.bitcast(slot, array.element.as_pointer())

    return types.CPointer(kind.dtype)(count, kind), emit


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
        return b.atomic_rmw("add", *arguments, "monotonic")

    return types.int64(counter, types.int64), emit
