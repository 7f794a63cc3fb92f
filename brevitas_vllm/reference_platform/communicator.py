"""What vLLM's CPU lacks: collectives of unequal sizes, and a batch-invariant all-reduce."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from ..numerics.invariance import wants_invariance


class ReferenceCommunicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Any:
        if not wants_invariance():
            return super().all_reduce(input_)  # type: ignore[no-untyped-call]
        # Gloo adds the ranks in an order that depends on a value's place in the tensor.
        first, *others = self.all_gather(input_[None].contiguous(), 0)
        return sum(others, first)

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        own = input_.movedim(dim, 0)
        sizes = sizes or [len(own)] * self.world_size
        padded = own.new_zeros(1, max(sizes), *own.shape[1:])
        padded[0, : len(own)] = own
        by_rank = zip(self.all_gather(padded, 0), sizes, strict=True)
        return torch.cat([rows[:size] for rows, size in by_rank]).movedim(0, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = input_.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=self.device_group)
        sizes = sizes or [total.shape[dim] // self.world_size] * self.world_size
        return torch.split(total, sizes, dim)[self.rank_in_group].contiguous()
