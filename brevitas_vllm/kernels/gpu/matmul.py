"""The matmul kernels for a GPU: what they serve, and how tensors reach their programs."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.packing import pack, unpack
from ...numerics.specs import ActivationSpec
from ...numerics.tensors import PackedWeight, Quantized
from ..base import GroupedKernel, Kernel, decodes_in_float32, values_of
from ..quantizers import byte_dtype
from . import launch as gpu

_DTYPES = torch.float32, torch.bfloat16, torch.float16
# Codes unpacked at a time while a weight is laid out.
_CHUNK = 1 << 24


def _multiplies(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device can multiply `dtype`. OCP FP8 needs Ada, gfx950 or later."""
    if dtype == torch.int8 or device.type != "cuda":
        return True
    return torch.cuda.get_device_capability(device) >= ((9, 5) if torch.version.hip else (8, 9))


def multiplies_bytes(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
    """Whether both sides are symmetric one-byte codes without groups, so scales can apply last."""
    spec = weight.spec
    return (
        input_spec is not None
        and byte_dtype(spec.element) == byte_dtype(input_spec.element) is not None
        and spec.element.bits == 8
        and not (
            spec.group_size or spec.zero_point or input_spec.group_size or input_spec.zero_point
        )
        # The GPU may sum FP8 products with less precision than a float32 model needs.
        and (spec.element.kind == "int" or weight.scale.itemsize == 2)
        and weight.scale.dtype in _DTYPES
        # No int32 sum of this many products can overflow.
        and weight.shard.size < 1 << 17
    )


class TritonScaled(Kernel):
    """Multiplies int8 or FP8 codes on the matrix units that take them."""

    name = "triton_scaled"
    takes_codes = True
    packed: Tensor
    scale: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        self._narrow = byte_dtype(weight.spec.element)
        self.register_buffer("packed", gpu.aligned(weight.packed), persistent=False)
        self.register_buffer("scale", gpu.aligned(weight.scale), persistent=False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        device, narrow = weight.packed.device, byte_dtype(weight.spec.element)
        fits = multiplies_bytes(weight, input_spec) and gpu.runs_on(device)
        return fits and narrow is not None and _multiplies(narrow, device)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        assert isinstance(x, Quantized)
        assert self._narrow is not None
        (rows, columns), tokens = self.packed.shape, len(x.codes)
        out = self.scale.new_empty(tokens, rows)
        tile = gpu.tile("scaled_matmul", tokens, out.device)
        tiles = gpu.ceil_div(tokens, tile["block_tokens"]) * gpu.ceil_div(rows, tile["block_rows"])
        arguments = {
            "x_at": gpu.aligned(x.codes.to(self._narrow)).view(tokens, columns),
            "x_scale_at": gpu.aligned(x.scale),
            "weight_at": self.packed.view(self._narrow),
            "scale_at": self.scale,
            "bias_at": None if bias is None else gpu.aligned(bias),
            "out_at": out,
            "tokens": tokens,
            "rows": rows,
            "columns": columns,
            "x_scale_pitch": int(x.scale.numel() > 1),
        }
        gpu.launch("scaled_matmul", (tiles,), arguments | tile)
        return out


def _planes(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Repacks each row as bit planes, so that no field crosses a 32-bit word.

    A plane has 1, 2, 4 or 8 bits of every code. For example, 5-bit codes become planes of 1 and 4.
    """
    pieces = []
    for rows in packed.split(_CHUNK // columns + 1):
        patterns = pad(unpack(rows, bits, columns), (0, -columns % 32))
        sizes = [size for size in (1, 2, 4, 8) if bits & size]
        planes = [pack(patterns >> (bits & size - 1) & (1 << size) - 1, size) for size in sizes]
        pieces.append(torch.cat(planes, dim=1).view(torch.int32))
    return torch.cat(pieces)


class TritonDecode(GroupedKernel):
    """Decodes any format of up to 8 bits, tile by tile, and multiplies the input's values."""

    name = "triton_decode"
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        element, shard, size = weight.spec.element, weight.shard, weight.spec.group_size
        self._columns = shard.size
        self._format = {
            "columns": shard.size,
            "groups": shard.group_count(size),
            "skipped": shard.start % size if size else 0,
            "group_size": size or 1 << 30,
            "bits": element.bits,
            "signed": element.min_value < 0,
            "mantissa_bits": getattr(element, "mantissa_bits", None),
            "exponent_bias": getattr(element, "exponent_bias", None),
        }
        self._run = math.gcd(size, shard.start) if size else 1 << 30
        planes = _planes(weight.packed, element.bits, shard.size)
        self.register_buffer("packed", planes, persistent=False)
        for name, values in (("scale", weight.scale), ("zero_point", weight.zero_point)):
            self.register_buffer(name, None if values is None else gpu.aligned(values), False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        fits = decodes_in_float32(weight.spec) and weight.scale.dtype in _DTYPES
        return fits and gpu.runs_on(weight.packed.device)

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, ends: Tensor | None = None
    ) -> Tensor:
        values, experts = gpu.aligned(values_of(x)), 1 if ends is None else len(ends)
        tokens, rows = len(values), len(self.packed) // experts
        out = (values.new_empty if ends is None else values.new_zeros)(tokens, rows)
        tile = gpu.tile("decode_matmul", gpu.ceil_div(tokens, experts), out.device)
        if values.itemsize == 4:  # float32 tiles must fit the same shared memory
            tile["block_columns"] = max(tile["block_columns"] // 2, 32)
        # Each expert's last tile may be partly empty. Launch enough tiles for the worst case,
        # because the grid must not depend on the routing.
        token_tiles = gpu.ceil_div(tokens, tile["block_tokens"]) + min(experts - 1, tokens)
        arguments = {
            "x_at": values.view(tokens, self._columns),
            "weight_at": self.packed,
            "scale_at": self.scale,
            "zero_point_at": self.zero_point,
            "bias_at": None if bias is None else gpu.aligned(bias),
            "ends_at": ends,
            "out_at": out,
            "tokens": tokens,
            "rows": rows,
            "experts": experts,
            "block_experts": gpu.power_of_two(experts),
            "run": math.gcd(self._run, tile["block_columns"]),
        }
        grid = (token_tiles * gpu.ceil_div(rows, tile["block_rows"]),)
        gpu.launch("decode_matmul", grid, arguments | self._format | tile)
        return out
