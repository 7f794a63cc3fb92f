"""The arithmetic of vLLM's LoRA layers, in plain torch that can be compiled.

vLLM's own for a CPU branches in Python on the batch's adapters, and a model that is traced once
would keep the branches of its first batch. Here each slot is computed for all tokens, and masked.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from ..vllm_compat.contracts.lora import LOGIT_SLOTS, TOKEN_SLOTS

# torch.compile traces this module, and cannot trace a contract.
_TOKEN_SLOTS, _LOGIT_SLOTS = TOKEN_SLOTS.name, LOGIT_SLOTS.name


def _by_slot(x: Tensor, stacked: Tensor, slots: Tensor) -> Tensor:
    """Each row times its slot's matrix, in float32. A row without an adapter gives zeros."""
    x, slots = x.to(stacked.dtype).float(), slots[: x.shape[0], None]
    product = x.new_zeros(x.shape[0], stacked.shape[2])
    for slot, matrix in enumerate(stacked[:, 0].unbind()):
        product = torch.where(slots == slot, linear(x, matrix.float()), product)
    return product


class ReferencePunicaWrapper(PunicaWrapperCPU):
    def add_shrink(
        self, y: Any, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **kwargs: Any
    ) -> None:
        for index, stacked in enumerate(lora_a_stacked):
            y[index].copy_(_by_slot(x.flatten(0, -2), stacked, getattr(self, _TOKEN_SLOTS)) * scale)

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        lora_b_stacked: Sequence[Tensor],
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        for index, (stacked, size) in enumerate(zip(lora_b_stacked, output_slices, strict=True)):
            columns = y.view(-1, y.shape[-1])[:, offset_start : offset_start + size]
            product = _by_slot(x[index], stacked, getattr(self, _TOKEN_SLOTS))
            columns.copy_(columns + product if add_inputs else product)
            offset_start += size

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        self.add_expand(y, (x,), (lora_b_stacked,), (y.shape[-1],), add_inputs=add_inputs)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        hidden = _by_slot(x.flatten(0, -2), lora_a_stacked, getattr(self, _LOGIT_SLOTS)) * scale
        # The logits still have the vocabulary's padding, which the adapter has no rows for.
        unpadded = y.view(-1, y.shape[-1])[:, : lora_b_stacked.shape[2]]
        unpadded += _by_slot(hidden, lora_b_stacked, getattr(self, _LOGIT_SLOTS))
