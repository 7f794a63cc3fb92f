"""The fused activation quantizer for a GPU.

It takes one launch. Where a scale spans ranks or tokens, a launch that summarizes comes before it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...numerics.activations import Gather
from ...numerics.sharding import Shard
from ...numerics.specs import ActivationSpec
from ...numerics.tensors import Quantized
from ..byte_codes import ByteCodes, byte_dtype, offset_of, to_bytes
from ..quantizers import QuantizerKernel, checked_global_scale, code_lookup, scale_lookup
from . import launch as gpu

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Values that one program holds at a time.
_TILE = 2048
# For a per-tensor scale, each program reads all tokens' summaries, so it takes several tokens.
_TOKENS_PER_PROGRAM = 8


class QuantizerForm(NamedTuple):
    """What a program is compiled for."""

    statistic: str | None
    per_tensor: bool
    # If ranks cut groups: where the gathered summaries of this rank's first group start and stop,
    # and those of its last.
    pieces: tuple[int, ...] | None
    ends_in_zeros: bool  # whether Brevitas pads this rank's last group
    whole: bool  # whether the zero-points are codes
    lowest: float
    highest: float
    offset: int


def _summary_size(spec: ActivationSpec) -> int:
    """It is the portable quantizer's, because a rank whose probe fails falls back to that."""
    return 3 if spec.dynamic and spec.dynamic.statistic == "signed_absmax" else 2


def _form(spec: ActivationSpec, shard: Shard) -> QuantizerForm:
    size, pieces = spec.group_size, None
    if size and shard.cuts(size):
        owners = shard.edge_groups(size)
        spans = [(owners.index(g), owners.count(g)) for g in owners[2 * shard.rank :][:2]]
        each = _summary_size(spec)
        pieces = tuple(each * at for first, count in spans for at in (first, first + count))
    return QuantizerForm(
        statistic=spec.dynamic.statistic if spec.dynamic else None,
        per_tensor=spec.depends_on_batch,
        pieces=pieces,
        ends_in_zeros=bool(size and shard.groups(size).stop * size > shard.width),
        whole=spec.zero_point == "integer",
        lowest=float(spec.element.min_value),
        highest=float(spec.element.max_value),
        offset=offset_of(spec.element),
    )


def _bits(tensor: Tensor | None) -> Tensor | None:
    kinds = {1: torch.int8, 2: torch.int16}
    return tensor if tensor is None else tensor.view(kinds.get(tensor.itemsize, tensor.dtype))


@cache
def _byte_lookup(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_bytes(code_lookup(spec, dtype, device), spec.element)


class TritonQuantizer(QuantizerKernel):
    name = "triton_quantizer"

    def __init__(self, spec: ActivationSpec, shard: Shard, gather: Gather | None) -> None:
        super().__init__(spec, shard, gather)
        self._form, size = _form(spec, shard), spec.group_size or shard.width
        self._spans_ranks = bool(spec.dynamic) and shard.cuts(spec.group_size)
        widest = _TILE // _TOKENS_PER_PROGRAM if spec.depends_on_batch else _TILE
        block = min(gpu.power_of_two(min(size, shard.size)), widest)
        self._sizes = {
            "columns": shard.size,
            "groups": shard.group_count(spec.group_size),
            "group_size": size,
            "skipped": shard.start % size,
            "block_groups": _TILE // block,
            "block": block,
        }

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype in _DTYPES and not spec.float32_scale and gpu.runs_on(device)

    def _launch(
        self, program: str, units: int, tensors: dict[str, Tensor | None], **others: Any
    ) -> None:
        grid = (gpu.ceil_div(units, self._sizes["block_groups"]),)
        bits = {name: _bits(tensor) for name, tensor in tensors.items()}
        gpu.launch(program, grid, bits | self._sizes | others)

    def _summaries(self, x: Tensor, is_padding: Tensor | None) -> Tensor | None:
        """Each token's summaries from all ranks, if a scale needs more than its own columns."""
        if not (self._spans_ranks or self._form.per_tensor):
            return None
        edges, signed = 2 if self._form.pieces else 1, self._form.statistic == "signed_absmax"
        own = x.new_empty(len(x), edges * _summary_size(self.spec))
        tensors = {"x_at": x, "is_padding_at": is_padding, "summaries_at": own}
        self._launch(
            "summarize", len(x) * edges, tensors, tokens=len(x), edges=edges, signed=signed
        )
        if not self._spans_ranks:
            return own
        assert self._gather is not None, "a shard that cuts a group needs the other ranks"
        return gpu.aligned(self._gather(own))

    def _quantize(
        self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None, is_padding: Tensor | None
    ) -> Quantized:
        import triton.language as tl

        spec, x, tokens, groups = self.spec, gpu.aligned(x), len(x), self._sizes["groups"]
        summaries, kind = self._summaries(x, is_padding), (spec, x.dtype, x.device)
        global_scale = checked_global_scale(spec, scale, x)
        if spec.dynamic:
            scale = x.new_empty(min(tokens, 1) if spec.depends_on_batch else tokens, groups)
            zero_point = torch.empty_like(scale) if spec.zero_point else None
        assert scale is not None, "a static quantizer needs its scale"
        scale = gpu.aligned(torch.atleast_2d(scale))
        zero_point = None if zero_point is None else gpu.aligned(torch.atleast_2d(zero_point))
        narrow = None if self.with_values or spec.group_size else byte_dtype(spec.element)
        codes = torch.empty_like(x, dtype=narrow)
        values = None if narrow else torch.empty_like(x)
        token_scale, nearest, rest = (
            x.new_empty(tokens, 1, dtype=dtype) if narrow and wanted else None
            for dtype, wanted in (
                (torch.float32, True),
                (torch.int32, spec.zero_point),
                (torch.float32, spec.zero_point),
            )
        )
        tensors = {
            "x_at": x,
            "summaries_at": summaries,
            "scale_at": scale,
            "zero_point_at": zero_point,
            "global_scale_at": None if global_scale is None else gpu.aligned(global_scale),
            "scales_at": scale_lookup(*kind) if spec.dynamic else None,
            "lookup_at": code_lookup(*kind),
            "byte_lookup_at": _byte_lookup(*kind) if narrow else None,
            "codes_at": codes,
            "values_at": values,
            "token_scale_at": token_scale,
            "nearest_at": nearest,
            "rest_at": rest,
        }
        width = 0 if summaries is None else summaries.shape[1]
        self._launch(
            "quantize",
            tokens * groups,
            tensors,
            tokens=tokens,
            count=width * tokens if spec.depends_on_batch else width,
            scale_pitch=groups if len(scale) > 1 else 0,
            global_pitch=int(global_scale is not None and global_scale.numel() > 1),
            form=self._form,
            dtype=getattr(tl, _DTYPES[x.dtype]),
            # A fused multiply-add would round once where Brevitas rounds twice.
            enable_fp_fusion=False,
        )
        parts = codes, scale, zero_point, spec.group_size, self.shard, values
        if token_scale is None:
            return Quantized(*parts)
        return ByteCodes(
            *parts, offset=self._form.offset, token_scale=token_scale, nearest=nearest, rest=rest
        )
