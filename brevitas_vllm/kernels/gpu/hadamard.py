"""A Hadamard rotation as two small matrix products."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.specs import Rotation
from ..base import RotationKernel
from . import launch as gpu

# A program reshapes one block of the rotation to a matrix, of at most this width and height.
_WIDEST, _TALLEST = 128, 256


def _sylvester(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def _padded(matrix: Tensor) -> Tensor:
    spare = max(gpu.power_of_two(len(matrix)), 16) - len(matrix)
    return pad(matrix, (0, spare, 0, spare))


def _width(spec: Rotation) -> int:
    """The width to reshape a block to. A small block stays one row; others become near square."""
    if spec.size <= _WIDEST:
        return spec.size
    return min(spec.size // spec.order, gpu.power_of_two(int(spec.size**0.5)), _WIDEST)


@cache
def _factors(
    spec: Rotation, entries: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor | None, Tensor]:
    """The left and the right matrix, which all layers with this rotation share."""
    matrix = torch.tensor(entries, dtype=torch.float32, device="cpu").view(spec.order, spec.order)
    width = _width(spec)
    if width == spec.size:
        whole = torch.kron(matrix, _sylvester(width // spec.order))
        return None, _padded(whole.T).to(device, dtype).contiguous()
    left = torch.kron(matrix, _sylvester(spec.size // width // spec.order))
    return _padded(left).to(device, dtype), _padded(_sylvester(width)).to(device, dtype)


class TritonHadamard(RotationKernel):
    name = "triton_hadamard"

    def __init__(self, spec: Rotation, matrix: Tensor) -> None:
        super().__init__(spec, matrix)
        self._width = _width(spec)
        self._height = spec.size // self._width
        self._factors = _factors(
            spec, tuple(matrix.flatten().tolist()), matrix.dtype, matrix.device
        )

    @staticmethod
    def supports(spec: Rotation, matrix: Tensor) -> bool:
        fits = matrix.itemsize == 2 and spec.size // _width(spec) <= _TALLEST
        return fits and gpu.runs_on(matrix.device)

    def forward(self, x: Tensor) -> Tensor:
        x, (left, right) = gpu.aligned(x), self._factors
        out = x.new_empty(len(x), self.spec.padded_width or x.shape[1])
        count = out.numel() // self._width
        # Without a left factor, a program takes several blocks at once.
        height, block_height = (32, 32) if left is None else (self._height, len(left))
        arguments = {
            "x_at": x,
            "left_at": left,
            "right_at": right,
            "out_at": out,
            "count": count,
            "columns": x.shape[1],
            "padded_width": self.spec.padded_width,
            "height": height,
            "width": self._width,
            "left_factor": self._height**-0.5,
            "right_factor": self._width**-0.5,
            "block_out": min(block_height, 32),
            "block_height": block_height,
            "block_width": len(right),
        }
        grid = gpu.ceil_div(count, height), gpu.ceil_div(height, 32)
        gpu.launch("hadamard", grid, arguments)
        return out
