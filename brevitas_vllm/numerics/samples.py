"""Inputs on which two quantizers that differ at all are likely to give different codes."""

import torch
from torch import Tensor


def sample_rows(columns: int, dtype: torch.dtype) -> Tensor:
    """Rows of ordinary, tiny, huge and one-sided values, with ties and edges between binades."""
    generator = torch.Generator().manual_seed(columns)
    noise = torch.randn(8, columns, generator=generator, device="cpu", dtype=torch.float32)
    index = torch.arange(columns, device="cpu")
    sign = 1 - 2 * (index % 2)
    rows = [
        noise[0],
        noise[1] * 40,
        noise[2] * 2e-5,  # below Brevitas' floor for scales
        noise[3] * 0.02 + 200 * (index == columns // 3),
        noise[4].abs() + 1,
        -noise[5].abs() - 1,
        noise[6] * (index * 20 / columns - 14).exp2(),  # a range wide enough for subnormal codes
        noise[7] * 0,
        sign * (index % 33) / 8,  # ties in rounding, under a peak that is a power of two
        sign * 8.0,  # a tie for the peak
        (noise[7] * 4).clamp(-15.9375, 15.9375),  # a peak whose logarithm rounds up in bfloat16
        sign * (1 + index / columns),
    ]
    return torch.stack(rows).to(dtype)


def sample_input(kind: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """An input for a layer of this kind and shape."""
    if kind == "embedding":
        return torch.tensor([[0], [rows // 2], [rows - 1]])
    return sample_rows(columns, dtype)
