"""The tuned CPU kernels: what they serve, and how tensors reach their compiled loops."""

from functools import cache
from importlib.util import find_spec
from threading import local

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ...numerics.packing import code_table
from ...numerics.specs import ActivationSpec, Element, IntFormat
from ...numerics.tensors import PackedWeight, Quantized
from ..base import GroupedKernel, Routing, decodes_in_float32, values_of
from ..byte_codes import offset_of
from .experts import multiply_experts
from .panels import DTYPES, FEW_TOKENS, address, loops, span_room, step, to_panels
from .threads import run, threads_for
from .tiles import tile_height

# From this many tokens on, it pays to decode a tile of weights once, for torch's float32 matmul.
_MANY_TOKENS = 64
_SMALL_SCRATCH_BYTES = 1 << 17
# An int32 holds the sum of this many products, since 255 * 128 * 2**16 < 2**31.
_LONGEST_INTEGER_SUM = 1 << 16


def _is_byte(element: Element) -> bool:
    return isinstance(element, IntFormat) and element.bits == 8


def _fits(weight: PackedWeight) -> bool:
    columns = step(weight.spec.element.bits)
    return (
        decodes_in_float32(weight.spec)
        and weight.packed.is_cpu
        and weight.scale.dtype in DTYPES
        and not any(n % columns for n in (weight.shard.size, weight.shard.start))
        and (weight.spec.group_size or columns) % columns == 0
        and find_spec("numba") is not None
    )


class _Panels(GroupedKernel):
    """Stores the weight as panels (see panels.py), and runs a compiled loop over them."""

    def _lay_out(self, weight: PackedWeight, packed: Tensor, word: torch.dtype, *own: int) -> None:
        """`own` are the fields of `MatmulArgs` from `weight_offset` to `table`."""
        shard, self._dtype = weight.shard, weight.scale.dtype
        rows, size = len(packed), weight.spec.group_size or shard.width
        self._rows, self._columns, groups = rows, shard.size, shard.group_count(size)
        dtype = DTYPES.index(self._dtype)
        self._fields = (
            rows,
            shard.size,
            weight.spec.element.bits,
            size,
            groups,
            shard.start % size,
            dtype,
            *own,
        )
        # The loops check no bounds, so `view` and `expand` check the tensors' shapes here. The
        # weight is copied because a slice of another tensor may not be aligned for wider words.
        packed = packed.clone(memory_format=torch.contiguous_format)
        words = packed.view(rows, shard.size * weight.spec.element.bits // 8).view(word)
        self.register_buffer("packed", to_panels(words), persistent=False)
        for name, values in (("scale", weight.scale), ("zero_point", weight.zero_point)):
            if values is not None:
                values = to_panels(values.detach().to(self._dtype).expand(rows, groups))
            self.register_buffer(name, values, persistent=False)

    def _count_tokens(self, x: Tensor) -> int:
        shape = x.shape
        if (
            len(shape) != 2
            or shape[1] != self._columns
            or x.dtype is not self._dtype
            or not x.is_cpu
        ):
            raise ValueError(
                f"{self.name} takes [tokens, {self._columns}] in {self._dtype} on the CPU, "
                f"not {list(shape)} in {x.dtype} on {x.device}"
            )
        return shape[0]

    def _weight_fields(self) -> tuple[int, ...]:
        # A module's attributes take several times longer to look up than these.
        return *self._fields, *map(address, self._buffers.values())

    def _threads(self, tokens: int) -> int:
        return threads_for(tokens * self._rows * self._columns)

    def _multiply(
        self,
        dot: str,
        tokens: int,
        x: Tensor,
        bias: Tensor | None,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
    ) -> Tensor:
        # The loops read bfloat16 and float32, so float16 goes as the latter.
        dtype = torch.float32 if self._dtype is torch.float16 else self._dtype
        x = _as(x, dtype)
        bias = bias if bias is None else _as(bias.expand(self._rows), dtype)
        room = span_room(dot, tokens, self._columns)
        copy, out = _scratch(room), x.new_empty(tokens, self._rows)
        inputs = tokens, dtype is torch.float32, x.data_ptr(), copy.data_ptr(), address(bias)
        parameters = 0, 0, 0, 0
        if scale is not None:
            wide = scale.dtype is not torch.bfloat16
            scale = _as(scale, torch.float32 if wide else torch.bfloat16)
            zero_point = zero_point if zero_point is None else _as(zero_point, dtype)
            parameters = scale.data_ptr(), wide, address(zero_point), scale.numel() > 1
        fields = *self._weight_fields(), *inputs, out.data_ptr(), *parameters
        if tokens:
            run(loops().matmul_loop(dot), fields, self._threads(tokens))
        return out if dtype is self._dtype else out.to(self._dtype)


class _SmallScratch(local):
    """Each thread keeps this for a few tokens, since allocating would be a tenth of their call."""

    def __init__(self) -> None:
        self.tensor = torch.empty(_SMALL_SCRATCH_BYTES, dtype=torch.uint8, device="cpu")


_small_scratch = _SmallScratch()


def _scratch(size: int) -> Tensor:
    if size <= _SMALL_SCRATCH_BYTES:
        return _small_scratch.tensor
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


@cache
def _lookup_table(element: Element) -> Tensor:
    """Cached for the life of the process, so that its address stays valid."""
    codes = code_table(element, torch.bfloat16, torch.device("cpu"))
    return torch.cat([torch.arange(-16, 0, device="cpu").to(codes), codes])


def _kind_of(weight: PackedWeight, has_bfloat16_dot: bool) -> str:
    """How loops/formats.py decodes this weight."""
    element = weight.spec.element
    # The table has a code's difference from a zero-point only if both are unsigned codes.
    in_table = not weight.spec.zero_point or (
        element.min_value == 0 and weight.has_whole_zero_points
    )
    if has_bfloat16_dot and element.bits == 4 and in_table:
        return "lookup"
    if isinstance(element, IntFormat):
        return "int" if element.signed else "uint"
    # One instruction converts a float16, subnormal or not, and these formats fit inside it.
    fits = element.exponent_bits <= 4 and abs(element.exponent_bias) < 32
    return "half" if fits and loops().HAS_HALF_CONVERSION else "float"


class CpuDecode(_Panels):
    """Decodes any format of up to 8 bits, and multiplies the input's values."""

    name = "cpu_decode"

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        element = weight.spec.element
        in_pairs = weight.scale.dtype == torch.bfloat16 and loops().HAS_BFLOAT16_DOT
        kind = _kind_of(weight, in_pairs)
        self._dot_for_few = "bfloat16" if kind == "lookup" else "float32"
        self._dot = "bfloat16" if in_pairs else "float32"
        self._lay_out(
            weight,
            weight.packed,
            torch.int16 if kind == "half" else torch.int32,
            *(0, 0, loops().decode_loop(kind, element.bits).address),
            *(getattr(element, name, 0) for name in ("mantissa_bits", "exponent_bias")),
            address(_lookup_table(element) if kind == "lookup" else None),
        )
        # Compile now, so that no request waits for it.
        for dot in self._dot_for_few, self._dot:
            loops().matmul_loop(dot)
        if not in_pairs:
            loops().tile_loop()

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return _fits(weight)

    def _by_tiles(self, x: Tensor, bias: Tensor | None) -> Tensor:
        lanes = loops().LANES
        height = tile_height(self._rows, self._columns)
        height += -height % lanes
        # Pad the stride: a power of two would map all of a panel's columns to one cache set.
        tile = x.new_empty((self._columns, height + 16), dtype=torch.float32)
        out, x = x.new_empty(len(x), self._rows), x.float()
        fields = *self._weight_fields(), 0, 0, 0, 0, 0, tile.data_ptr(), 0, 0, 0, 0
        for top in range(0, self._rows, height):
            rows = min(height, self._rows - top)
            run(loops().tile_loop(), (top, top + rows, tile.shape[1], *fields), self._threads(1))
            own = None if bias is None else bias[top : top + rows].float()
            out[:, top : top + rows] = linear(x, tile[:, :rows].T, own)
        return out

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        values = values_of(x)
        tokens = self._count_tokens(values)
        if routing:
            fields, dots = self._weight_fields(), (self._dot_for_few, self._dot)
            return multiply_experts(fields, dots, routing, values, is_padded=self.batch_invariant)
        if self.batch_invariant:
            # The loops sum in another order for a few tokens, and for the last of an odd number.
            padded = pad(values, (0, 0, 0, max(tokens % 2, FEW_TOKENS + 2 - tokens)))
            return self._multiply(self._dot, len(padded), padded, bias)[:tokens]
        if tokens >= _MANY_TOKENS and self._dot == "float32":
            return self._by_tiles(values, bias)
        dot = self._dot if tokens > FEW_TOKENS else self._dot_for_few
        return self._multiply(dot, tokens, values, bias)


class CpuW8A8(_Panels):
    """Sums the products of codes exactly, then applies zero-points and scales in float64."""

    name = "cpu_w8a8"
    takes_codes = True

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        assert input_spec is not None
        self._dot, offset = loops().INTEGER_DOT, 128 - offset_of(weight.spec.element)
        word = torch.int32 if self._dot == "int8" else torch.int16
        offsets = offset, offset_of(input_spec.element)
        self._lay_out(weight, weight.packed ^ offset, word, *offsets, 0, 0, 0, 0)
        loops().matmul_loop(self._dot)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return (
            input_spec is not None
            and _is_byte(input_spec.element)
            and input_spec.group_size is None
            and weight.spec.group_size is None
            and _is_byte(weight.spec.element)
            and weight.shard.size <= _LONGEST_INTEGER_SUM
            and _fits(weight)
        )

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        assert isinstance(x, Quantized)
        tokens, scale, zero_point = self._count_tokens(x.codes), x.scale, x.zero_point
        if scale.numel() not in (1, tokens):
            raise ValueError(f"{self.name} got {scale.numel()} scales for {tokens} tokens")
        if zero_point is not None:
            # Brevitas subtracts a float32 zero-point from 16-bit codes, and torch rounds it first.
            zero_point = zero_point.to(self._dtype).expand_as(scale)
        if routing:
            fields, dots = self._weight_fields(), (self._dot, self._dot)
            return multiply_experts(fields, dots, routing, x.codes, scale, zero_point)
        return self._multiply(self._dot, tokens, x.codes, bias, scale, zero_point)
