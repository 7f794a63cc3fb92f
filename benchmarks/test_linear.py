"""Each kernel, with its activation quantizer, beside the float layer and the alternatives to it."""

from functools import cache, lru_cache, partial

import pytest

from brevitas_vllm.kernels.base import KernelFamily, size_class
from brevitas_vllm.kernels.choice import choose_kernel, kernels
from brevitas_vllm.kernels.portable import Portable
from brevitas_vllm.kernels.timing import BySizeClass
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.plugin.kernels import times_folder

from . import layers, machine
from .cases import FORMATS, SCHEMES, SHAPES, TABLE_SHAPE, TARGETS, TOKENS, random_weight
from .layers import ALL_SHAPES, checked_layer, random_input
from .oracles import brevitas_layer
from .peers import PEERS, is_registered, outside_an_engine, prepare_any_vllm

prepare_any_vllm()


def _offered(table, scheme):
    """The kernels for this format, with each of a family's in its place."""
    sample = random_weight(FORMATS[scheme].weight, 256, 256), FORMATS[scheme].input
    for kind in table:
        if issubclass(kind, KernelFamily):
            yield from kind.variants(*sample, None)
        elif kind.supports(*sample):
            yield kind


@cache
def _choice(scheme, shape):
    """The plugin's own choice for each size class, after its probe and any timing at load."""
    weight = random_weight(FORMATS[scheme].weight, *ALL_SHAPES[shape])
    with outside_an_engine():
        chosen = choose_kernel(weight, FORMATS[scheme].input, times_folder())
    return [
        type(each) for each in (chosen.kernels if isinstance(chosen, BySizeClass) else [chosen])
    ]


def _is_chosen(scheme, shape, kernel, tokens):
    kinds = _choice(scheme, shape)
    return kernel is kinds[min(size_class(tokens), len(kinds) - 1)]


_FAMILIES = [kind for kind in kernels() if issubclass(kind, KernelFamily)]
_DEFAULT = [k for k in kernels() if not (k.opt_in or k in _FAMILIES or k is Portable)]
_OPT_IN = [kind for kind in kernels() if kind.opt_in and kind not in _FAMILIES]


def _label(kernel):
    """The kernels of a family share its name."""
    return kernel.__name__ if kernel.name in (x.name for x in _FAMILIES) else kernel.name


def _first(scheme):
    """A device for which we have no kernel of our own has none."""
    return next(_offered(_DEFAULT, scheme), None)


def _parametrized(triples, *, in_table=True):
    cases = [
        pytest.param(
            *(scheme, shape, kernel, tokens),
            id=f"{scheme}-{shape}-{_label(kernel)}-{tokens}",
            marks=[pytest.mark.kernels] if in_table and shape == TABLE_SHAPE else [],
        )
        for shape, scheme, kernel in triples
        if kernel
        for tokens in (TOKENS if shape in SHAPES else (1,))
    ]
    return pytest.mark.parametrize(("scheme", "shape", "kernel", "tokens"), cases)


_OURS = [(TABLE_SHAPE, x, kernel) for x in FORMATS for kernel in _offered(_DEFAULT, x)]
_OURS += [(shape, x, _first(x)) for shape in ALL_SHAPES if shape != TABLE_SHAPE for x in SCHEMES]
_INVARIANT = [(shape, x, _first(x)) for shape in (TABLE_SHAPE, "down") for x in SCHEMES]
_OTHERS = [(TABLE_SHAPE, x, k) for x in FORMATS for k in _offered((*_OPT_IN, *PEERS, Portable), x)]
_OTHERS += [
    (shape, x, kernel)
    for x in FORMATS
    for kernel in _offered(_FAMILIES, x)
    for shape in (SHAPES if x in SCHEMES else [TABLE_SHAPE])
]


@pytest.fixture
def offered(kernel_row, scheme, shape, kernel, tokens):
    chosen = _is_chosen(scheme, shape, kernel, tokens)
    is_built_in = kernel in kernels() and not is_registered(kernel)
    return partial(
        kernel_row,
        partial(checked_layer, scheme, shape, kernel),
        kernel=_label(kernel),
        chosen=chosen,
        must_work=chosen or is_built_in,
    )


@_parametrized(_OURS)
def test_kernel(offered, scheme, shape, kernel, tokens):
    target = None
    if scheme in SCHEMES and kernel is _first(scheme):
        target = TARGETS[scheme][TOKENS.index(tokens)] if shape in SHAPES else 1
    offered(ours=True, target=target)


@_parametrized(_INVARIANT, in_table=False)
def test_invariant(kernel_row, scheme, shape, kernel, tokens):
    """Against the case of the same name in `test_kernel`, this is what batch invariance costs."""
    prepare = partial(checked_layer, scheme, shape, kernel, invariant=True)
    must_work = not is_registered(kernel)
    kernel_row(prepare, kernel=kernel.name, chosen=None, must_work=must_work, ours=True)


@_parametrized(_OTHERS)
def test_other(offered, scheme, shape, kernel, tokens):
    offered(ours=False)


@lru_cache(1)
def _brevitas_layer(scheme):
    return brevitas_layer(scheme, *SHAPES[TABLE_SHAPE])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_other_brevitas(timed, scheme, tokens):
    """Times Brevitas' fake-quant layer, and checks that `SCHEMES` quantizes inputs as it does."""
    layer, x = _brevitas_layer(scheme), random_input(TABLE_SHAPE, tokens)
    values = quantize(x, spec).dequantize() if (spec := SCHEMES[scheme].input) else x
    rows = layers.checked_rows(TABLE_SHAPE)
    layers.check(layer(x)[:, rows], values, layer.quant_weight().value[rows], Scheme())
    float_dtype = layers.fastest_float(TABLE_SHAPE, tokens)
    # Brevitas reads tensor values back to the CPU, so a CUDA graph cannot capture its layer.
    calls = partial(layer, x), layers.float_call(TABLE_SHAPE, x, float_dtype)
    both = (machine.finished(call, 1, in_a_graph=False) for call in calls)
    timed(*both, float_dtype=float_dtype, ours=False)
