"""The loaders of vLLM's own methods: on every rank, a layer equals its library's or is refused."""

from random import Random

import pytest
import torch
from hypothesis import example, given, reject
from hypothesis import strategies as st

from brevitas_vllm.numerics.method_bounds import method_bound

from .fuzzing import Values, fuzzed
from .layer_harness import Shape, platform
from .method_harness import SCHEMES, MethodHarness
from .method_support import skip_without_methods


@st.composite
def shapes(draw, unit):
    """Each rank gets whole multiples of `unit`, or else what a loader has to cut or refuse."""
    kind = draw(st.sampled_from(["qkv", "merged", "column", "row", "replicated"]))
    ranks, small = draw(st.sampled_from([1, 2, 3, 4, 8])), st.integers(1, 3)
    # The tools themselves write only layers of whole groups.
    piece = draw(st.sampled_from([unit, unit, unit // 2])) if ranks % 2 == 0 else unit
    columns = draw(small) * (ranks * piece if kind == "row" else unit)
    common = {"bias": draw(st.booleans())}
    if kind in ("qkv", "merged"):
        common["fused_on_disk"] = draw(st.booleans())
    if kind == "qkv":
        counts = (n for n in range(1, ranks + 1) if ranks % n == 0 and n * piece % unit == 0)
        kv_heads = draw(st.sampled_from(list(counts)))
        return Shape(
            kind, ranks, columns, (ranks * draw(small), kv_heads, kv_heads), piece, **common
        )
    parts = draw(st.lists(small, min_size=2, max_size=2)) if kind == "merged" else [draw(small)]
    size = ranks * piece if kind in ("merged", "column") else unit
    return Shape(kind, ranks, columns, tuple(size * each for each in parts), **common)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_method_shards(scheme):
    skip_without_methods(platform())
    if platform().name != "ReferencePlatform":
        pytest.skip("the simulated ranks run these methods only with the reference kernels")
    served, unit = [], SCHEMES[scheme].unit

    @fuzzed(share=0.1, at_least=5)
    # A small budget seldom draws ranks whose input columns cut through a group.
    @example(Shape("row", 2, 3 * unit, (unit,)), 0, Random(0))
    @example(Shape("row", 4, 3 * unit, (unit,)), 0, Random(0))
    @given(shapes(unit), st.integers(0, 1 << 16), st.randoms())
    def check(shape, seed, order):
        with MethodHarness(scheme, shape, seed) as harness:
            x = Values(seed).tensor(5, shape.columns, torch.bfloat16)
            values, flips, weight, bias = harness.reference(x)
            try:
                harness.load(order)
                # An engine runs each layer while it starts, so an error here also stops it.
                outputs = harness.forward(x)
            except (AssertionError, RuntimeError, ValueError):
                # vLLM may refuse a shard that cuts through a group, and no other.
                assert harness.cuts_a_group
                reject()
            expected = torch.nn.functional.linear(values, weight, bias)
            ranks = shape.ranks if shape.kind == "row" else 1
            bound = method_bound(
                values.to(x), flips, weight.to(x), bias, ranks, all_reduced=ranks > 1
            )
            for rank, output in enumerate(outputs):
                distances = bound.compare(output, expected, torch.tensor(shape.rows_of_rank(rank)))
                assert {name: each for name, each in distances.items() if not each.ok} == {}
            served.append(shape)

    check()
    assert any(shape.ranks > 1 for shape in served)
