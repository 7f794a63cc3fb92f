"""Finds the rows that pad a batch, which a dynamic per-tensor scale must leave out.

A CUDA graph runs on a fixed number of rows, and those after the last token hold anything, even NaN.
"""

from torch import Tensor

from ...refusals import REFUSALS


def padding_mask(rows: int, layer_name: str) -> Tensor | None:
    """vLLM's mask is a static buffer on the device, so it also holds in each replay of a graph."""
    # Imported here, so that the benchmarks can run a block of experts on a machine without vLLM.
    from vllm import envs
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context, is_forward_context_available

    # The head and a vision tower run outside the model's forward pass, where nothing is padded.
    if not is_forward_context_available():
        return None
    context = get_forward_context()
    # vLLM keeps its mask up to date only with this variable, which is on by default.
    is_padding: Tensor | None = context.is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    if is_padding is not None and len(is_padding) == rows:
        return is_padding
    if context.cudagraph_runtime_mode != CUDAGraphMode.NONE:
        raise REFUSALS["unmarked-padding"].error(layer_name)
    return None
