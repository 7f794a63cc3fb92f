"""How programs are declared, and how they round to 16 bits.

Triton's interpreter has no bfloat16 arithmetic, so under it values are rounded to bfloat16 but kept
in float32.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Under the interpreter, helpers stay plain functions: each call of a jitted one takes milliseconds.
helper = (lambda function: function) if INTERPRETED else triton.jit
# These arguments change from call to call. One binary takes all their values, so that the binary
# that serves is the probed one.
program = triton.jit(
    do_not_specialize=[
        *("tokens", "count", "slots", "top_k", "block_slots"),
        *("scale_pitch", "global_pitch", "has_bias", "trips_per_split"),
        *("table_pitch", "page_size"),
    ]
)


@helper
def nearest_bfloat16(x):
    """The bits of a float32 that is no NaN, rounded to nearest and ties to even."""
    bits = x.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int32)


@helper
def to_bits(x, dtype: tl.constexpr):
    """Round float32 to 16 bits, to nearest and ties to even. The bits come as an int32."""
    if dtype == tl.bfloat16:
        bits = tl.where(x == x, nearest_bfloat16(x), 0x7FFF)
    else:
        bits = x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    return bits


@helper
def from_bits(bits, dtype: tl.constexpr):
    """The float32 of the number in the lowest 16 bits."""
    if dtype == tl.bfloat16:
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return x


@helper
def narrow(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        x = from_bits(to_bits(x.to(tl.float32), dtype), dtype)
    else:
        x = x.to(dtype)
    return x


@helper
def view(bits, dtype: tl.constexpr):
    """The number in the lowest 16 bits, as `narrow` would hold it."""
    if INTERPRETED:
        x = narrow(from_bits(bits, dtype), dtype)
    else:
        x = bits.to(tl.int16).to(dtype, bitcast=True)
    return x
