"""Compares a kernel with plain torch at load time, before it serves any request.

Kernels that are right on one processor have been wrong on the next, most often at extreme codes.
Triton compiles a program anew for each kind of argument, so a probe makes every kind of call that
serving will.
"""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ..numerics.activations import quantize
from ..numerics.bounds import compare_relative, output_bound, transform_bound
from ..numerics.packing import code_table, pack
from ..numerics.samples import sample_rows
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec, Rotation, Scheme
from ..numerics.tensors import PackedWeight, Quantized, count_differences, mismatches
from .base import Kernel, RotationKernel, values_of
from .portable import PortableRotation
from .quantizers import PortableQuantizer, QuantizerKernel

# The probe's weight repeats this many distinct rows. It is a prime, so that the repetition does not
# line up with any kernel's tiles.
_ROWS = 23
_TALLEST = 1 << 14
# Kernels take other paths for one token, for a few, and for many.
_TOKENS = 1, 7, 32, 70


def _block(like: PackedWeight) -> PackedWeight:
    """A small weight in the format of `like`.

    Its first rows have the largest code, the smallest, and the two in turn. The others are random.
    """
    spec, columns, random = like.spec, like.shard.size, torch.Generator().manual_seed(0)
    table = code_table(spec.element, torch.float64, torch.device("cpu"))
    valid = ((table >= spec.element.min_value) & (table <= spec.element.max_value)).nonzero()[:, 0]
    valid = valid[table[valid].argsort()]
    choice = torch.randint(len(valid), (_ROWS, columns), generator=random)
    choice[0], choice[1], choice[2] = -1, 0, -(torch.arange(columns) % 2)
    shape = _ROWS, like.scale.shape[1]
    noise = torch.rand(2, *shape, generator=random, dtype=torch.float32)
    scale = (1 + noise[0]) / spec.element.max_value / 16
    if (like.scale < 0).any():
        scale[::2] *= -1
    zero_point = noise[1] * spec.element.max_value
    zero_point = zero_point.round() if like.has_whole_zero_points else zero_point
    return replace(
        like,
        packed=pack(valid[choice], spec.element.bits).to(like.packed.device),
        scale=scale.to(like.scale),
        zero_point=None if like.zero_point is None else zero_point.to(like.scale),
        row_group=None if like.row_group is None else torch.arange(_ROWS).to(like.row_group),
    )


def _take(weight: PackedWeight, rows: Tensor) -> PackedWeight:
    names = (
        ("packed", "scale", "zero_point") if weight.row_group is None else ("packed", "row_group")
    )
    tensors = {name: getattr(weight, name) for name in names}
    return replace(weight, **{name: t[rows] for name, t in tensors.items() if t is not None})


def _inputs(columns: int, dtype: torch.dtype) -> Tensor:
    extremes = torch.tensor([[4.0], [-4.0]], dtype=dtype).expand(-1, columns)
    return torch.cat([extremes, sample_rows(columns, dtype)])


def _static(spec: ActivationSpec, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if spec.dynamic:
        return None, None
    dtype = torch.float32 if spec.float32_scale else like.dtype
    scale, zero_point = like.new_tensor([3 / spec.element.max_value, 1.3], dtype=dtype)
    return scale, zero_point if spec.zero_point else None


def _operand(x: Tensor, spec: ActivationSpec | None, shard: Shard) -> Tensor | Quantized:
    if spec is None:
        return x
    return quantize(
        x, spec, *_static(spec, x), shard=shard, gather=lambda t: t.repeat(1, shard.ranks)
    )


@torch.no_grad()
def matmul_fault(
    kernel: type[Kernel], like: PackedWeight, input_spec: ActivationSpec | None, experts: int = 0
) -> str | None:
    """What the kernel gets wrong on a weight of this format, shape and device, if anything."""
    device, height = like.packed.device, len(like.packed) // (experts or 1)
    # A kernel may be compiled for the number of experts, and for what divides the height.
    height = min(height, -(-_TALLEST // (experts or 1) // 256) * 256 + height % 256)
    with torch.device("cpu"):
        block, samples = _block(like), _inputs(like.shard.size, like.scale.dtype).to(device)
        rows = torch.arange(height * (experts or 1)) % _ROWS
        biases = [None] if experts else [torch.linspace(-1, 1, _ROWS).to(like.scale), None]
    tested = kernel(_take(block, rows), input_spec)
    # For experts, the path depends on the tokens that each has on average.
    counts = sorted({*_TOKENS, *(tokens * experts for tokens in _TOKENS[2:] if experts)})
    for bias, tokens in product(biases, counts):
        order, split = torch.arange(tokens, device="cpu"), tokens // 2
        x = _operand(samples[order % len(samples)], input_spec, like.shard)
        if experts:
            # The first expert and the last share the tokens, and any others get none.
            ends = torch.tensor([split] * (experts - 1) + [tokens], device=device)
            actual = tested(x, None, ends)
        else:
            actual = tested(x, None if bias is None else bias[rows])
        if (actual.shape, actual.dtype) != ((tokens, height), samples.dtype):
            return f"it returns {list(actual.shape)} in {actual.dtype}"
        if tokens > _TOKENS[-1]:
            order = torch.linspace(0, tokens - 1, _TOKENS[-1], device="cpu").long()
            x = _operand(samples[order % len(samples)], input_spec, like.shard)
        actual, values, weight = actual[order], values_of(x), block.decode()
        # On the extreme codes, a matmul in float32 would itself round the same way at every term.
        expected = values.cpu().double() @ weight.cpu().double().T
        expected = expected if bias is None else expected + bias.cpu()
        bound = output_bound(values, weight, bias, Scheme(block.spec, input_spec))
        usable = expected.to(actual.dtype).isfinite().all(1)
        parts = (
            (usable & (order < split), rows[:height]),
            (usable & (order >= split), rows[-height:]),
        )
        for own, outputs in (part for part in parts if part[0].any()):
            distances = bound.of_tokens(own).compare(actual[own], expected[own], outputs)
            for measure, distance in distances.items():
                if not distance.ok:
                    return f"with {tokens} tokens, its {measure} error is {distance}"
    return None


@torch.no_grad()
def quantizer_fault(
    kind: type[QuantizerKernel],
    spec: ActivationSpec,
    shard: Shard,
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    with torch.device("cpu"):
        x = _inputs(shard.size, dtype)
        # Some divisions flush subnormal numbers to zero.
        x = torch.cat([x, x[2:3] * torch.finfo(dtype).tiny / 4]).to(device)
    pair = [
        each(spec, shard, lambda t: t.repeat(1, shard.ranks)) for each in (kind, PortableQuantizer)
    ]
    # A single token has a single row of scales, for which a kernel may be compiled separately.
    for pair[0].with_values, batch in product((False, True), (x, x[2:3].clone())):
        actual, expected = (each(batch, *_static(spec, x)) for each in pair)
        counts = count_differences(actual.widened(), expected)
        counts["values that differ"] = mismatches(actual.dequantize(), expected.dequantize())
        if wrong := [f"{count} {what}" for what, count in counts.items() if count]:
            return f"it has {wrong[0]}"
    return None


@torch.no_grad()
def rotation_fault(kind: type[RotationKernel], spec: Rotation, matrix: Tensor) -> str | None:
    with torch.device("cpu"):
        x = _inputs(spec.padded_width or 2 * spec.size, matrix.dtype).to(matrix.device)
    expected = PortableRotation(spec, matrix)(x)
    usable = expected.isfinite().all(1)
    actual = kind(spec, matrix)(x)[usable]
    distance = compare_relative(actual, expected[usable], transform_bound(spec, x.dtype))
    return None if distance.ok else f"its relative error is {distance}"
