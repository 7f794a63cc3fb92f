"""Keeps the rows that pad a batch out of a dynamic per-tensor scale.

A CUDA graph runs on a fixed number of rows, and those after the last token hold anything, even NaN.
"""

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

from ..refusals import REFUSALS


def with_neutral_padding(x: Tensor, layer_name: str) -> Tensor:
    """Each padding row becomes a copy of the first token's, which changes no minimum or maximum.

    vLLM's mask is a static buffer on the device, so this also holds in each replay of a graph.
    """
    # The head and a vision tower run outside the model's forward pass, where nothing is padded.
    if not is_forward_context_available():
        return x
    context = get_forward_context()
    # vLLM keeps its mask up to date only with this variable, which is on by default.
    is_padding = context.is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    if is_padding is not None and len(is_padding) == len(x):
        return torch.where(is_padding[:, None], x[:1], x)
    if context.cudagraph_runtime_mode != CUDAGraphMode.NONE:
        raise REFUSALS["unmarked-padding"].error(layer_name)
    return x
