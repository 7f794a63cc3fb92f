"""The bound on attention with a quantized softmax, where a last bit can flip a probability's code.

Each step is followed as an interval. Rounding and quantizing never change the order of two values,
so the ends of an interval stay its ends. Most intervals then hold just one code.
"""

import torch
from torch import Tensor

from .attention import QuantizeSoftmax, for_each_query_head
from .bounds import unit_roundoff

# The roundings of float32 that an exponential and a division may be off by, as on a GPU. The
# exponential's error also grows with its argument.
_EXPONENTIAL, _PER_UNIT_OF_ARGUMENT = 16, 4


def _probability_range(query: Tensor, key: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    dtype, u_sum = query.dtype, unit_roundoff(torch.float32)
    query, key = query.double(), key.double()
    scores = (query @ key.mT).masked_fill_(~visible, -torch.inf)
    summing = (query.abs() * (query.shape[-1] * u_sum)) @ key.abs().mT
    low, high = ((scores + sign * summing).to(dtype).double() for sign in (-1, 1))
    peak = high.amax(-1, keepdim=True)
    arguments = (peak - low).nan_to_num_(posinf=0.0)
    terms = visible.sum(-1, keepdim=True) + _EXPONENTIAL
    slack = arguments.mul_(_PER_UNIT_OF_ARGUMENT).add_(terms).mul_(u_sum).exp_()
    low, high = low.sub_(peak).exp_().div_(slack), high.sub_(peak).exp_().mul_(slack)
    lowest, highest = low / high.sum(-1, keepdim=True), high / low.sum(-1, keepdim=True)
    return lowest.to(dtype), highest.clamp_max_(1).to(dtype)


def softmax_bound(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, softmax: QuantizeSoftmax
) -> tuple[Tensor, Tensor]:
    """For the arguments of `attend`: each element's expected value, and how far off it may be."""
    u, tiny = unit_roundoff(query.dtype), torch.finfo(query.dtype).tiny
    key, value = (for_each_query_head(x, query.shape[-3]) for x in (key, value.double()))
    low, high = (softmax(end).double() for end in _probability_range(query, key, visible))
    expected = (low + high) @ value / 2
    summing = visible.sum(-1, keepdim=True).double() * unit_roundoff(torch.float32)
    error = ((high - low).abs_() / 2 + summing * high.abs()) @ value.abs()
    return expected, error + u * (expected.abs() + error).clamp_min(tiny)
