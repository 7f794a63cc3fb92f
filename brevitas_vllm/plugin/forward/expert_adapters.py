"""Adds LoRA adapters to quantized experts, from the stacks that vLLM's LoRA layer fills.

vLLM computes them inside its own kernels for experts, which ours replace. This is plain torch with
shapes that do not depend on the routing, so that a CUDA graph can capture it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...numerics.invariance import served_linear


class ExpertAdapters(nn.Module):
    """The adapters of one of the experts' two matmuls: gate and up, or down."""

    def __init__(self, lora_a: Sequence[Tensor], lora_b: Sequence[Tensor], slots: Tensor) -> None:
        """Each logical layer has an A and a B, as [slots, this rank's experts, outputs, inputs].

        `slots` is the buffer in which vLLM puts each token's slot before a step, or -1 for none.
        """
        super().__init__()
        # These stay vLLM's tensors, which it overwrites in place, so they are not registered.
        self._factors, self._slots = list(zip(lora_a, lora_b, strict=True)), (slots,)

    def forward(self, x: Tensor, output: Tensor, tokens: Tensor, experts: Tensor | int) -> Tensor:
        """Each row has its token's index and its expert's local id, or all have one expert."""
        slots, updates = self._slots[0][tokens, None], []
        among = slice(experts, experts + 1) if isinstance(experts, int) else slice(None)
        for lora_a, lora_b in self._factors:
            is_chosen: Tensor | bool = True
            if isinstance(experts, Tensor):
                is_chosen = experts[:, None] == torch.arange(lora_a.shape[1], device=x.device)
            # A row gets exact zeros from every slot and expert but its own, so those do not round.
            update = x.new_zeros(len(x), lora_b.shape[2], dtype=lora_b.dtype)
            for slot, (a, b) in enumerate(zip(lora_a[:, among], lora_b[:, among], strict=True)):
                hidden = served_linear(x.to(a.dtype), a.flatten(0, 1)).unflatten(1, a.shape[:2])
                hidden = hidden.where(((slots == slot) & is_chosen)[..., None], 0)
                update += served_linear(hidden.flatten(1), b.transpose(0, 1).flatten(1))
            updates.append(update)
        return output + torch.cat(updates, dim=1).to(output.dtype)
