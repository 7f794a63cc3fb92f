"""A whole block of experts as the plugin serves it, beside the same block in float."""

from functools import cache, lru_cache, partial

import pytest
import torch

from . import machine
from .cases import DEVICE, DTYPE, EXPERT_SCHEMES, EXPERT_SHAPES, TOKENS
from .checks import error_share
from .float_experts import FloatExperts


@lru_cache(1)
def _block(scheme, shape):
    pytest.importorskip("pydantic", reason="the plugin describes its layers with pydantic")
    from .experts import Block, Sizes

    block = Block(EXPERT_SCHEMES[scheme], Sizes(*EXPERT_SHAPES[shape]))
    return block, *machine.out_of_cache(block.served)


@cache
def _inputs(shape, tokens):
    """Each token's experts are drawn evenly."""
    experts, top_k, hidden, _ = EXPERT_SHAPES[shape]
    scores, ids = torch.randn(tokens, experts, device=DEVICE).topk(top_k)
    return torch.randn(tokens, hidden, device=DEVICE).to(DTYPE), scores.softmax(1), ids.int()


@lru_cache(2)
def _float_weights(shape, name):
    experts, _, hidden, inner = EXPERT_SHAPES[shape]
    sizes, dtype = ((2 * inner, hidden), (hidden, inner)), machine.FLOATS[name]
    rows = (torch.randn(size, device=DEVICE).to(dtype) / size[1] ** 0.5 for size in sizes)
    first = [each.repeat(experts, 1, 1) for each in rows]
    copies = machine.ROTATED_BYTES // sum(each.nbytes for each in first)
    return [first, *([each.clone() for each in first] for _ in range(copies))]


def _float_call(shape, tokens, name):
    x, weights, ids = _inputs(shape, tokens)
    blocks = [FloatExperts(*each, ids.long()) for each in _float_weights(shape, name)]
    return partial(machine.in_turn(blocks), x.to(machine.FLOATS[name]), weights)


@cache
def _fastest_float(shape, tokens):
    return machine.fastest_float(partial(_float_call, shape, tokens))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
@pytest.mark.parametrize("shape", EXPERT_SHAPES)
def test_experts(beside_float, shape, scheme, tokens):
    block, served, size = _block(scheme, shape)
    from .experts import traced

    inputs, (experts, top_k, hidden, inner) = _inputs(shape, tokens), EXPERT_SHAPES[shape]
    calls, output = traced(block.served(), *inputs)
    kernels = dict.fromkeys(name for call in calls.values() for name in call.kernels)
    beside_float(
        partial(served, *inputs),
        partial(_float_call, shape, tokens),
        fastest=_fastest_float(shape, tokens),
        work=(size * len(inputs[2].unique()) // experts, tokens * top_k * 3 * hidden * inner),
        kernel=" + ".join(kernels),
        chosen=True,
        error_share=error_share(block.distances(calls, output, *inputs)),
        ours=True,
    )
