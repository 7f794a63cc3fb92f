"""The Triton matmul for weights of any format, and the layout that makes them cheap to decode.

A slab is 16 or 32 neighbouring columns, which share a scale. A period is the fewest slabs whose
codes fill whole words. Within it, the words of lane `i` hold column `i` of each slab in turn. So
one shift and one mask give a whole slab, already laid out as the matrix units take it.

A row's whole periods are its body. The rest, its tail, stays packed as in the checkpoint, and is
decoded several times slower. So is the whole row in float32, or if its groups cut slabs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.packing import pack, unpack
from ...numerics.specs import ActivationSpec, FloatFormat
from ...numerics.tensors import PackedWeight, Quantized
from ..base import SIZE_CLASSES, Routing, decodes_in_float32, values_of
from . import launch as gpu
from .matmul import DTYPES, TritonMatmul

# Codes unpacked at a time while a weight is laid out.
_CHUNK = 1 << 24
_WHOLE_ROW = 1 << 30


class WeightForm(NamedTuple):
    """What a program is compiled for."""

    bits: int
    middle: int  # what was added to an integer code to make it unsigned
    mantissa_bits: int | None
    exponent_bias: int | None
    zero_point: bool
    whole: bool  # whether the zero-points are codes
    scales_exactly: bool  # whether a code times its scale needs no rounding
    group_size: int
    skipped: int  # columns of the first group that belong to earlier ranks
    run: int  # the largest power of two of columns that no group's boundary cuts
    per_group: int  # stored numbers for each group: a scale, and perhaps a zero-point or padding
    slab: int
    fields: int  # slabs in a period
    has_ptx: bool


def _has_body(weight: PackedWeight) -> bool:
    """A minifloat's bits must fit those of the dtype, and so must the factor that rebiases them."""
    element, dtype = weight.spec.element, weight.scale.dtype
    if not isinstance(element, FloatFormat):
        return dtype.itemsize == 2
    exponent_bits = {torch.bfloat16: 8, torch.float16: 5}.get(dtype, 0)
    return element.exponent_bits < exponent_bits and 0 <= element.exponent_bias < 16


def _scales_exactly(weight: PackedWeight) -> bool:
    """bfloat16 has eight significant bits, which hold the product of two numbers with four."""
    element = weight.spec.element
    if weight.scale.dtype != torch.bfloat16 or not isinstance(element, FloatFormat):
        return False
    return weight.has_mx_scales or (element.mantissa_bits <= 3 and weight.has_short_scales)


def _form(weight: PackedWeight, has_ptx: bool) -> tuple[WeightForm, torch.dtype, int]:
    """Also returns the dtype of the words, and the number of periods."""
    element, size = weight.spec.element, weight.spec.group_size
    # In 32 bits, fewer fields need a shift. For other widths, a period would be too long.
    word = torch.int32 if not has_ptx and element.bits in (4, 8) else torch.int16
    fields = 8 * word.itemsize // math.gcd(element.bits, 8 * word.itemsize)
    run = math.gcd(size, weight.shard.start, _WHOLE_ROW) if size else _WHOLE_ROW
    slab = min(run, 32 if fields < 8 else 16)
    periods = weight.shard.size // (fields * slab) if slab >= 16 and _has_body(weight) else 0
    # Triton prefetches nothing smaller than a word. So in the body, a scale shares one with its
    # zero-point, or with the next scale if a period has both, or else with padding.
    is_padded = periods > 0 and not (run == size and run < fields * slab)
    form = WeightForm(
        bits=element.bits,
        middle=(element.kind == "int" and element.min_value < 0) << element.bits - 1,
        mantissa_bits=getattr(element, "mantissa_bits", None),
        exponent_bias=getattr(element, "exponent_bias", None),
        zero_point=weight.spec.zero_point,
        whole=weight.has_whole_zero_points,
        scales_exactly=_scales_exactly(weight),
        group_size=size or _WHOLE_ROW,
        skipped=weight.shard.start % size if size else 0,
        run=run,
        per_group=1 + (weight.spec.zero_point or is_padded),
        slab=slab,
        fields=fields,
        has_ptx=has_ptx,
    )
    return form, word, periods


def _lay_out(
    packed: Tensor, form: WeightForm, word: torch.dtype, columns: int, body_columns: int
) -> tuple[Tensor, Tensor]:
    """The body and the tail of some rows."""
    patterns, rows = unpack(packed, form.bits, columns) ^ form.middle, len(packed)
    slabs = patterns[:, :body_columns].unflatten(1, (-1, form.fields, form.slab))
    lanes = pack(slabs.transpose(2, 3).flatten(0, 2), form.bits).view(word)
    body = lanes.view(rows, slabs.shape[1], form.slab, lanes.shape[1]).transpose(2, 3)
    return body.flatten(1), pack(patterns[:, body_columns:], form.bits)


class TritonDecode(TritonMatmul):
    """Decodes any format of up to 8 bits in registers, and multiplies the input's values."""

    name = "triton_decode"
    program, table = "decode_matmul", "decode"
    body: Tensor | None
    tail: Tensor | None
    groups: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        form, word, periods = _form(weight, self._gpu.has_ptx)
        self._form, self._period = form, form.fields * form.slab
        self._body_columns = periods * self._period
        chunks = weight.packed.split(_CHUNK // self._columns + 1)
        pieces = (_lay_out(rows, form, word, self._columns, self._body_columns) for rows in chunks)
        body, tail = (torch.cat(own) for own in zip(*pieces, strict=True))
        parts = weight.scale, weight.scale if weight.zero_point is None else weight.zero_point
        groups = torch.stack(parts[: form.per_group], dim=2).flatten(1)
        if periods:
            groups = pad(groups, (0, groups.shape[1] % 2)).view(torch.int32)
        self._keep(body=body if periods else None, tail=tail if tail.numel() else None)
        self._keep(groups=groups.T)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        fits = decodes_in_float32(weight.spec) and weight.scale.dtype in DTYPES
        return fits and gpu.runs_on(weight.packed.device)

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        values = values_of(x)
        tile = self._tile(len(values), routing, 16, self._form.bits, self._period)
        trips, left = divmod(self._body_columns, tile.block_columns)
        arguments = {
            "body_at": self.body,
            "tail_at": self.tail,
            "groups_at": self.groups,
            "body_columns": self._body_columns,
            "body_pitch": 0 if self.body is None else self.body.shape[1],
            "group_pitch": self._rows,
            "form": self._form,
            "ragged": left > 0,
        }
        if self._gpu.has_ptx and tile.block_tokens <= SIZE_CLASSES[0]:
            # ptxas would spill to stay at 80 registers, although shared memory limits occupancy.
            arguments["maxnreg"] = 255
        return self._launch(values, bias, routing, tile, trips, arguments)
