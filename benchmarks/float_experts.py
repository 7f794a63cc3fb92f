"""A block of experts in float, as fast as plain torch runs one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, linear, silu

from .cases import DEVICE

# Elsewhere, torch's grouped matmul is a loop that reads its offsets back to the host, which a CUDA
# graph cannot capture.
HAS_GROUPED_MATMUL = (
    DEVICE.type == "cuda"
    and not torch.version.hip
    and torch.cuda.get_device_capability()[0] in (9, 10)
)


class FloatExperts(nn.Module):
    """It sorts the pairs beforehand, which a served block cannot. So it errs on the fast side."""

    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]

    def __init__(
        self, gate_up: Tensor, down: Tensor, ids: Tensor, grouped: bool = HAS_GROUPED_MATMUL
    ) -> None:
        super().__init__()
        self.register_buffer("gate_up", gate_up)
        self.register_buffer("down", down)
        order, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=len(down))
        self._tokens, self._unsorted = order // ids.shape[1], order.argsort()
        self._counts, self._ends = counts.tolist(), counts.cumsum(0).int()
        self._multiply: Callable[..., Tensor] = self._at_once if grouped else self._in_turn

    def _at_once(self, x: Tensor, weights: Tensor) -> Tensor:
        return grouped_mm(x, weights.mT, offs=self._ends)

    def _in_turn(self, x: Tensor, weights: Tensor) -> Tensor:
        parts = enumerate(x.split(self._counts))
        return torch.cat([linear(rows, weights[at]) for at, rows in parts if len(rows)])

    def forward(self, x: Tensor, topk_weights: Tensor) -> Tensor:
        gate, up = self._multiply(x[self._tokens], self.gate_up).chunk(2, 1)
        by_pair = self._multiply(silu(gate) * up, self.down)[self._unsorted]
        return (topk_weights.to(x.dtype)[:, None] @ by_pair.view(*topk_weights.shape, -1))[:, 0]
