"""The tuned CPU kernels: what they serve, and how tensors reach their compiled loops."""

from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...numerics.specs import ActivationSpec, Element, IntFormat
from ...numerics.tensors import PackedWeight, Quantized
from ..base import Kernel, decodes_in_float32, values_of
from .panels import DTYPES, LANES, MatmulArgs, Narrowing, address, loops, step, to_panels
from .threads import run

# Below this many products, waking the other threads takes longer than the work.
_PARALLEL_PRODUCTS = 1 << 17
# From this many tokens on, it pays to decode a tile of weights once, for torch's matmul.
_MANY_TOKENS = 64
_TILE_WEIGHTS = 1 << 21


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


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def fastest_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch's matmul is fastest for values of `dtype`.

    bfloat16 is slower than float32 unless the CPU has instructions for it.
    """
    native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return dtype if native else torch.float32


class _Panels(Kernel):
    """Stores the weight as panels (see panels.py), and runs a compiled loop over them."""

    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        element, shard = weight.spec.element, weight.shard
        rows, size = len(weight.packed), weight.spec.group_size or shard.width
        groups = shard.group_count(size)
        self._rows, self._columns, self._groups = rows, shard.size, groups
        if isinstance(element, IntFormat):
            kind, minifloat = "int" if element.signed else "uint", (0, 0)
        else:
            # One instruction converts a float16, subnormal or not, and these formats fit inside it.
            fits = (
                element.exponent_bits <= 4
                and abs(element.exponent_bias) < 32
                and loops().has("f16c")
            )
            kind, minifloat = (
                "half" if fits else "float",
                (element.mantissa_bits, element.exponent_bias),
            )
        self._variant = kind, element.bits, self.takes_codes
        self._format = size, groups, shard.start % size, *minifloat
        self._row_bytes = shard.size * element.bits // 8

        # The loops check no bounds, so `view` and `expand` check the tensors' shapes here. The
        # weight is copied because a slice of another tensor may not be aligned for wider words.
        packed = weight.packed.clone(memory_format=torch.contiguous_format)
        words = packed.view(rows, self._row_bytes).view(
            torch.int16 if self.takes_codes or kind == "half" else torch.int32
        )
        self.register_buffer("packed", to_panels(words), persistent=False)
        for name, values in (("scale", weight.scale), ("zero_point", weight.zero_point)):
            if values is not None:
                values = to_panels(values.detach().to(weight.scale.dtype).expand(rows, groups))
            self.register_buffer(name, values, persistent=False)
        loops().matmul(*self._variant)

    def _count_tokens(self, x: Tensor) -> int:
        if x.shape[1:] != (self._columns,) or not x.is_cpu or x.dtype not in DTYPES:
            raise ValueError(
                f"{self.name} takes [tokens, {self._columns}] in float32, bfloat16 or float16 on "
                f"the CPU, not {list(x.shape)} in {x.dtype} on {x.device}"
            )
        return x.shape[0]

    def _run(self, top: int, rows: int, tokens: int, *rest: int) -> None:
        """`rest` are the last fields of the `MatmulArgs`, and `top` is the first row of a panel."""
        scale, zero_point = self.scale, self.zero_point
        skipped = top * self._groups * scale.itemsize
        job = MatmulArgs(
            rows,
            self._columns,
            *self._format,
            DTYPES.index(scale.dtype),
            self.packed.data_ptr() + top * self._row_bytes,
            scale.data_ptr() + skipped,
            0 if zero_point is None else zero_point.data_ptr() + skipped,
            tokens,
            *rest,
        )
        parallel = (tokens or 1) * rows * self._columns >= _PARALLEL_PRODUCTS
        run(loops().matmul(*self._variant), job, torch.get_num_threads() if parallel else 1)

    def _multiply(
        self, tokens: int, x: Tensor, terms: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out = x.new_empty((tokens, self._rows), dtype=torch.float32)
        if tokens:
            self._run(0, self._rows, tokens, x.data_ptr(), address(terms), out.data_ptr())
        return out if bias is None else out.add_(bias)


class CpuDecode(_Panels):
    """Decodes any format of up to 8 bits, and multiplies the input's values."""

    name = "cpu_decode"

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return _fits(weight)

    def _by_tiles(self, x: Tensor, bias: Tensor | None) -> Tensor:
        height = (
            min(-(-self._rows // LANES), max(_TILE_WEIGHTS // self._columns // LANES, 16)) * LANES
        )
        # Pad the stride: a power of two would map all of a panel's columns to one cache set.
        tile = x.new_empty((self._columns, height + LANES), dtype=torch.float32)
        out, x = x.new_empty(len(x), self._rows), x.to(fastest_dtype(x.dtype))
        for top in range(0, self._rows, height):
            rows = min(height, self._rows - top)
            self._run(top, rows, 0, 0, 0, tile.data_ptr(), tile.shape[1])
            own = None if bias is None else bias[top : top + rows].to(x.dtype)
            out[:, top : top + rows] = linear(x, tile[:, :rows].to(x.dtype).T, own)
        return out

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        values = values_of(x)
        if (tokens := self._count_tokens(values)) >= _MANY_TOKENS:
            return self._by_tiles(values, bias)
        return self._multiply(tokens, _floats(values), None, bias).to(values.dtype)


class CpuW8A8(_Panels):
    """Sums the products of codes exactly, then applies zero-points and scales in float64."""

    name = "cpu_w8a8"
    takes_codes = True

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        assert input_spec is not None
        self._code_range = int(input_spec.element.min_value), int(input_spec.element.max_value)
        loops().narrowing()

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return (
            input_spec is not None
            and _is_byte(input_spec.element)
            and input_spec.group_size is None
            and weight.spec.group_size is None
            and _is_byte(weight.spec.element)
            and _fits(weight)
        )

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Quantized)
        tokens, scale = self._count_tokens(x.codes), _floats(x.scale)
        codes = x.codes.contiguous() if x.codes.dtype == torch.bfloat16 else _floats(x.codes)
        if scale.numel() not in (1, tokens):
            raise ValueError(f"{self.name} got {scale.numel()} scales for {tokens} tokens")
        zero_point = x.zero_point
        if zero_point is not None:
            # Brevitas subtracts a float32 zero-point from 16-bit codes, and torch rounds it first.
            zero_point = _floats(zero_point.to(x.codes.dtype).expand_as(scale))
        narrowed = codes.new_empty((tokens + 1, self._columns), dtype=torch.int16)
        terms = codes.new_empty((tokens, 3), dtype=torch.float64)
        job = Narrowing(
            tokens,
            self._columns,
            *self._code_range,
            scale.numel() > 1,
            codes.dtype == torch.float32,
            codes.data_ptr(),
            scale.data_ptr(),
            address(zero_point),
            narrowed.data_ptr(),
            terms.data_ptr(),
        )
        run(loops().narrowing(), job)
        return self._multiply(tokens, narrowed, terms, bias).to(x.codes.dtype)
