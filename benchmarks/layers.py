"""A linear layer on one kernel, checked and ready to be timed, and its float counterpart."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache, partial

import torch
from torch import Tensor, nn

from brevitas_vllm.kernels.base import Kernel
from brevitas_vllm.kernels.choice import choose_quantizer
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.invariance import VARIABLE
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.numerics.tensors import count_differences
from brevitas_vllm.utils.patching import temporary_environment

from . import machine
from .cases import DEVICE, DTYPE, FORMATS, SHAPES, SMALL_SHAPES, TABLE_SHAPE, random_weight
from .checks import Checked, error_share
from .peers import outside_an_engine

ALL_SHAPES = SHAPES | SMALL_SHAPES
# Only this many outputs at each end of a layer are checked, because computing the error bound takes
# float64 products on the CPU.
_CHECKED = 48


def random_input(shape: str, tokens: int) -> Tensor:
    return torch.randn(tokens, ALL_SHAPES[shape][1], device=DEVICE).to(DTYPE)


@lru_cache(2)
def _float_layer(shape, dtype):
    layer = nn.Linear(*ALL_SHAPES[shape][::-1], bias=False, dtype=dtype, device=DEVICE)
    return machine.out_of_cache(partial(deepcopy, layer))[0]


def float_call(shape: str, x: Tensor, name: str) -> Callable[[], Tensor]:
    dtype = machine.FLOATS[name]
    return partial(_float_layer(shape, dtype), x.to(dtype))


@cache
def _fastest_float(shape, tokens):
    return machine.fastest_float(partial(float_call, shape, random_input(shape, tokens)))


def fastest_float(shape: str, tokens: int) -> str:
    """One of the large layers stands for them all."""
    return _fastest_float(TABLE_SHAPE if shape in SHAPES else shape, tokens)


@lru_cache(1)
def _layer(name, shape, kernel, *, invariant):
    scheme = FORMATS[name]
    weight = random_weight(scheme.weight, *ALL_SHAPES[shape])

    def build():
        return kernel(replace(weight, packed=weight.packed.clone()), scheme.input)

    with outside_an_engine(), temporary_environment({VARIABLE: str(int(invariant))}):
        return weight, *machine.out_of_cache(build)


def checked_rows(shape: str) -> Tensor:
    return torch.arange(-_CHECKED, _CHECKED, device=DEVICE) % ALL_SHAPES[shape][0]


def check(output: Tensor, values: Tensor, weight: Tensor, scheme: Scheme) -> float:
    expected = (values.float() @ weight.float().T).to(DTYPE)
    return error_share(output_bound(values, weight, None, scheme).compare(output, expected).items())


def checked_layer(
    name: str, shape: str, kernel: type[Kernel], x: Tensor, *, invariant: bool = False
) -> Checked:
    """The call includes quantizing `x`."""
    weight, layer, size = _layer(name, shape, kernel, invariant=invariant)
    scheme = FORMATS[name]
    operand, values = (lambda: x), x
    if spec := scheme.input:
        quantizer = choose_quantizer(spec, weight.shard, DTYPE, x.device)(spec, weight.shard, None)
        quantizer.with_values = not kernel.takes_codes
        operand, expected = partial(quantizer, x, None, None), quantize(x, spec)
        assert not any(count_differences(operand().widened(), expected).values())
        values = expected.dequantize()
    rows = checked_rows(shape)
    share = check(layer(operand(), None)[:, rows], values, weight.decode(rows), scheme)
    return Checked(lambda: layer(operand(), None), share, size)
