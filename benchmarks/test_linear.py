"""Each kernel, with its activation quantizer, beside the float layer and the alternatives to it."""

from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from brevitas_vllm.kernels.base import KernelFamily
from brevitas_vllm.kernels.choice import choose_quantizer, kernels
from brevitas_vllm.kernels.portable import Portable
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.invariance import VARIABLE
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.numerics.tensors import count_differences
from brevitas_vllm.quantize.presets import PRESETS
from brevitas_vllm.utils.patching import temporary_environment

from . import machine
from .cases import DEVICE, DTYPE, SCHEMES, SHAPES, SMALL_SHAPES, TARGETS, TOKENS, random_weight
from .peers import PEERS, building, is_from_vllm, vllm_peers

# The slow alternatives are timed on this shape alone.
_SQUARE = "o"
_SHAPES = SHAPES | SMALL_SHAPES
# Only this many outputs at each end of a layer are checked, because computing the error bound takes
# float64 products on the CPU.
_CHECKED = 48


def _sample(name):
    return random_weight(SCHEMES[name].weight, 256, 256), SCHEMES[name].input


def _serving(table, name):
    single = (k for k in table if not (k.opt_in or issubclass(k, KernelFamily)))
    return [kernel for kernel in single if kernel.supports(*_sample(name))]


@lru_cache(2)
def _float_layer(shape, dtype):
    layer = nn.Linear(*_SHAPES[shape][::-1], bias=False, dtype=dtype, device=DEVICE)
    return machine.out_of_cache(partial(deepcopy, layer))[0]


def _input(shape, tokens):
    return torch.randn(tokens, _SHAPES[shape][1], device=DEVICE).to(DTYPE)


def _float_call(shape, x, name):
    dtype = machine.FLOATS[name]
    return partial(_float_layer(shape, dtype), x.to(dtype))


@cache
def _fastest_float(tokens, shape=_SQUARE):
    x = _input(shape, tokens)
    return min(machine.FLOATS, key=lambda n: machine.best_seconds(_float_call(shape, x, n), 3))


@pytest.fixture
def beside_float(timed, before):
    def time(call, shape, x, size, **described):
        # Keep the baseline's float dtype. Where bf16 and fp32 nearly tie, a switch between them
        # would look like a change in our kernel's speed.
        alike = shape if shape in SMALL_SHAPES else _SQUARE
        name = before.float_dtype if before else _fastest_float(len(x), alike)
        calls = machine.finished(call), machine.finished(_float_call(shape, x, name))
        work = size, x.numel() * _SHAPES[shape][0]
        timed(*calls, work=work, calls=machine.CALLS, float_dtype=name, **described)

    return time


@lru_cache(1)
def _layer(name, shape, kernel, *, invariant):
    scheme = SCHEMES[name]
    weight = random_weight(scheme.weight, *_SHAPES[shape])

    def build():
        return kernel(replace(weight, packed=weight.packed.clone()), scheme.input)

    with building(kernel), temporary_environment({VARIABLE: str(int(invariant))}):
        return weight, *machine.out_of_cache(build)


def _check(output, values, weight, rows, scheme):
    expected = (values.float() @ weight.float().T).to(DTYPE)
    distances = output_bound(values, weight, None, scheme).compare(output[:, rows], expected)
    assert all(distance.ok for distance in distances.values()), distances


def _ends(shape):
    return torch.arange(-_CHECKED, _CHECKED, device=DEVICE) % _SHAPES[shape][0]


def checked_call(name, shape, kernel, x, *, invariant=False):
    """Checks the kernel's output for `x`, then returns the call to time and the layer's bytes."""
    weight, layer, size = _layer(name, shape, kernel, invariant=invariant)
    scheme = SCHEMES[name]
    operand, values = (lambda: x), x
    if spec := scheme.input:
        quantizer = choose_quantizer(spec, weight.shard, DTYPE, x.device)(spec, weight.shard, None)
        quantizer.with_values = not kernel.takes_codes
        operand, expected = partial(quantizer, x, None, None), quantize(x, spec)
        assert not any(count_differences(operand().widened(), expected).values())
        values = expected.dequantize()
    rows = _ends(shape)
    _check(layer(operand(), None), values, weight.decode(rows), rows, scheme)
    return (lambda: layer(operand(), None)), size


def _label(kernel):
    return kernel.__name__ if is_from_vllm(kernel) else kernel.name


def _cases(triples):
    return [
        pytest.param(name, shape, kernel, tokens, id=f"{name}-{shape}-{_label(kernel)}-{tokens}")
        for shape, name, kernel in triples
        for tokens in (TOKENS if shape in SHAPES else (1,))
    ]


CHOSEN = {name: _serving(kernels(), name)[0] for name in SCHEMES}
_OURS = [
    (shape, name, kernel)
    for shape in _SHAPES
    for name in SCHEMES
    for kernel in _serving(kernels(), name)
    if kernel is CHOSEN[name] or (shape == _SQUARE and kernel is not Portable)
]
_INVARIANT = [(shape, name, CHOSEN[name]) for shape in (_SQUARE, "down") for name in SCHEMES]
_OTHERS = [(_SQUARE, name, k) for name in SCHEMES for k in _serving((*PEERS, Portable), name)]
_OTHERS += [(s, name, k) for name in SCHEMES for k in vllm_peers(*_sample(name)) for s in SHAPES]


@pytest.mark.parametrize(("name", "shape", "kernel", "tokens"), _cases(_OURS))
def test_kernel(beside_float, name, shape, kernel, tokens):
    x = _input(shape, tokens)
    call, size = checked_call(name, shape, kernel, x)
    target = TARGETS[name][TOKENS.index(tokens)] if shape in SHAPES else 1
    beside_float(call, shape, x, size, ours=True, target=target if kernel is CHOSEN[name] else None)


@pytest.mark.parametrize(("name", "shape", "kernel", "tokens"), _cases(_INVARIANT))
def test_invariant(beside_float, name, shape, kernel, tokens):
    """Against the case of the same name in `test_kernel`, this is what batch invariance costs."""
    x = _input(shape, tokens)
    call, size = checked_call(name, shape, kernel, x, invariant=True)
    beside_float(call, shape, x, size, ours=True)


@pytest.mark.parametrize(("name", "shape", "kernel", "tokens"), _cases(_OTHERS))
def test_other(beside_float, name, shape, kernel, tokens):
    x = _input(shape, tokens)
    try:
        call, size = checked_call(name, shape, kernel, x)
    except (RuntimeError, AssertionError) as error:
        if kernel is Portable:
            raise
        pytest.skip(f"this peer is wrong here, or does not run: {error}")
    beside_float(call, shape, x, size, ours=False)


@lru_cache(1)
def _brevitas_layer(name):
    from brevitas.nn import QuantLinear

    from brevitas_vllm.quantize.apply import quantizers

    weight, inputs = quantizers(PRESETS[name])
    layer = QuantLinear(
        *SHAPES[_SQUARE], False, weight_quant=weight, input_quant=inputs, dtype=DTYPE
    )
    return layer.to(DEVICE, DTYPE).eval()


@pytest.mark.skipif(not find_spec("brevitas"), reason="Brevitas is not installed")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", SCHEMES)
def test_other_brevitas(timed, name, tokens):
    """Times Brevitas' fake-quant layer, and checks that `SCHEMES` quantizes inputs as it does."""
    layer, x, rows = _brevitas_layer(name), _input(_SQUARE, tokens), _ends(_SQUARE)
    values = quantize(x, spec).dequantize() if (spec := SCHEMES[name].input) else x
    _check(layer(x), values, layer.quant_weight().value[rows], rows, Scheme())
    float_dtype = _fastest_float(tokens)
    # Brevitas reads tensor values back to the CPU, so a CUDA graph cannot capture its layer.
    calls = partial(layer, x), _float_call(_SQUARE, x, float_dtype)
    timed(*(lambda call=call: call().cpu() for call in calls), float_dtype=float_dtype, ours=False)
