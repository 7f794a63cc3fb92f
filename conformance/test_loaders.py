"""vLLM's real layer classes and weight loaders: whatever arrives, a layer ends exact or refuses."""

from dataclasses import replace

import pytest
import torch
from hypothesis import reject, seed
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from brevitas_vllm import RefusedError
from brevitas_vllm.quantization.presets import both
from brevitas_vllm_fixtures.algorithms import Rotate
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES

from .fuzzing import BUDGET, DTYPES, limits
from .layer_harness import BrevitasOverflowError, LayerHarness, Shape

ROWS = SCHEMES | FEATURES
CHECKPOINT_FAULTS = {
    "a row more": lambda t: torch.cat([t, t[:1]]),
    "a row less": lambda t: t[1:],
    "rows twice": lambda t: torch.cat([t, t]),
    "a column more": lambda t: torch.cat([t, t[:, :1]], dim=1),
    "a column less": lambda t: t[:, 1:],
    "flat": lambda t: t.flatten(),
    "a scalar": lambda t: t[0, 0],
    "another dtype": lambda t: t.double(),
    "not finite": lambda t: t * torch.nan,
}


@st.composite
def shapes(draw, kind):
    ranks = draw(st.sampled_from([1, 2, 4, 8, 16]) if kind == "head" else st.integers(1, 16))
    small = st.integers(1, 5)
    columns = ranks * draw(st.integers(1, 12)) if kind == "row" else draw(st.integers(8, 100))
    shape = Shape(kind, ranks, columns, (), bias=draw(st.booleans()))
    if kind == "qkv":
        shared = [n for n in range(1, ranks) if ranks % n == 0]
        kv_heads = draw(st.sampled_from([ranks, 2 * ranks, *shared]))
        parts = max(ranks, kv_heads) * draw(st.integers(1, 2)), kv_heads, kv_heads
        return replace(shape, parts=parts, head_size=draw(small), fused_on_disk=draw(st.booleans()))
    if kind == "merged":
        parts = tuple(ranks * n for n in draw(st.lists(small, min_size=2, max_size=3)))
        return replace(shape, parts=parts, fused_on_disk=draw(st.booleans()))
    rows = ranks * draw(small) if kind == "column" else draw(st.integers(2, 150))
    return replace(shape, parts=(rows,))


@st.composite
def rows(draw, shape):
    """A row of the tables, with any group size, and rotations that Brevitas has for this width."""
    row = ROWS[draw(st.sampled_from(list(ROWS)))]
    sizes = both(group_size=draw(st.integers(1, 40)))
    blocks = [size for size in (2, 4, 8, 12, 16, 20, 32) if shape.columns % size == 0]
    rotations = [Rotate(expansion=1), *(Rotate(block=size) for size in blocks)]
    before = [draw(st.sampled_from(rotations)) if isinstance(a, Rotate) else a for a in row.before]
    dynamic_logits = shape.kind == "head" and row.output and not row.is_static
    too_small = min(*shape.rows, shape.columns) < 6  # for a branch of rank 6
    return replace(
        row,
        settings=None if row.settings is None else {**row.settings, **sizes},
        output=None if dynamic_logits or not row.output else {**row.output, **sizes},
        before=tuple(before),
        after=() if too_small else row.after,
    )


class Loading(RuleBasedStateMachine):
    kinds = ()

    def __init__(self):
        super().__init__()
        self.harness = None
        self.arrived = {}  # for each logical layer and suffix, whether its latest values were right

    @initialize(data=st.data(), dtype=DTYPES, complete=st.sampled_from([True, True, True, False]))
    def build(self, data, dtype, complete):
        shape = data.draw(st.sampled_from(self.kinds).flatmap(shapes), "shape")
        chosen = [data.draw(rows(shape), "row")]
        chosen += [data.draw(st.just(chosen[0]) | rows(shape), "row") for _ in shape.rows[1:]]
        try:
            harness, self.complete = LayerHarness(shape, chosen, dtype), complete
        except BrevitasOverflowError:
            assert dtype == torch.float16
            reject()
        self.keys = [(n, key) for n, layer in harness.layers.items() for key in layer.row_widths()]
        try:
            harness.start()
        except RefusedError as error:
            harness.close()
            # The one layout that cannot be served.
            assert "reorders this layer's outputs" in str(error)  # noqa: PT017
            assert shape.fused_on_disk
            return
        self.harness = harness
        for name in harness.names if shape.bias else ():
            self.send(name, "bias", harness.tensors[name]["bias"])

    def send(self, name, suffix, tensor):
        for rank in range(self.harness.shape.ranks):
            self.harness.send(rank, name, suffix, tensor)

    def pick(self, number):
        name, suffix = self.keys[number % len(self.keys)]
        return name, suffix, self.harness.tensors[name][suffix]

    @rule(number=st.integers(0, 11), right=st.booleans())
    def arrives(self, number, right):
        if self.harness:
            name, suffix, tensor = self.pick(number)
            self.send(name, suffix, tensor if right else tensor.flip(0))
            self.arrived[name, suffix] = right

    @rule(number=st.integers(0, 11))
    def arrives_fused(self, number):
        if not self.harness:
            return
        suffix, names = self.pick(number)[1], self.harness.names
        if all((name, suffix) in self.keys for name in names):
            pieces = [self.harness.tensors[name][suffix] for name in names]
            if len({piece.shape[1] for piece in pieces}) == 1:
                self.send("fused", suffix, torch.cat(pieces))
                self.arrived |= {(name, suffix): True for name in names}

    @rule(number=st.integers(0, 11), fault=st.sampled_from(list(CHECKPOINT_FAULTS)))
    def arrives_damaged(self, number, fault):
        if self.harness:
            name, suffix, tensor = self.pick(number)
            with pytest.raises(RefusedError, match=suffix):
                self.send(name, suffix, CHECKPOINT_FAULTS[fault](tensor))

    def teardown(self):
        if not self.harness:
            return
        with self.harness as harness:
            for name, suffix in self.keys:
                if not self.arrived.get((name, suffix), not self.complete):
                    self.send(name, suffix, harness.tensors[name][suffix])
                    self.arrived[name, suffix] = True
            if len(self.arrived) < len(self.keys):
                with pytest.raises(RefusedError, match="is missing"):
                    harness.finish()
                return
            harness.finish()
            harness.check()
            with pytest.raises(RefusedError, match="bare tensors"):
                self.send(*self.pick(0))


@pytest.mark.parametrize(
    "kinds", [("qkv",), ("merged",), ("row",), ("column", "replicated", "head")], ids="-".join
)
def test_a_layer_ends_exact_or_refuses(kinds):
    machine = seed(BUDGET.seed)(type("Loading", (Loading,), {"kinds": kinds}))
    run_state_machine_as_test(machine, settings=limits(1 / 60, at_least=15, stateful_step_count=10))


def test_counterexample_of_a_fused_tensor_whose_members_have_different_numbers_of_groups():
    shape, row = Shape("merged", 11, 37, (33, 44)), ROWS["groups-dim0"]
    with LayerHarness(shape, [row, row], torch.float16) as harness:
        harness.start()
        for suffix in harness.layers["a"].row_widths():
            for rank in range(shape.ranks):
                harness.send(
                    rank, "fused", suffix, torch.cat([harness.tensors[n][suffix] for n in "ab"])
                )
        harness.finish()
        harness.check()


@pytest.mark.parametrize("name", ["int32-bias", "groups-dim0", "w3a6-odd-groups"])
def test_counterexamples_in_which_brevitas_overflows_float16(name):
    """A 32-bit bias does, and so does the zero-point of a group with one negative value."""
    eight_bits = both(bit_width=8) if name == "int32-bias" else {}
    row = replace(ROWS[name], settings=ROWS[name].settings | both(group_size=1) | eight_bits)
    with pytest.raises(BrevitasOverflowError):
        LayerHarness(Shape("row", 1, 8, (40,), bias=True), [row], torch.float16)


@pytest.mark.parametrize(
    ("row", "columns", "gathered"),
    [
        ("w4a16", 96, []),
        ("w8a8-static", 96, []),
        ("mxfp4", 128, []),
        ("block-rotation", 128, []),
        ("smoothquant", 96, []),
        ("w8a8", 96, [2]),
        ("svdquant", 96, [2]),
        ("mxfp4", 96, [4]),
        ("rotation", 96, [48]),
        ("expansion", 96, [48]),
    ],
)
def test_a_row_parallel_layer_communicates_no_more_than_it_must(row, columns, gathered):
    """`gathered` is how many numbers a rank sends for each token, besides vLLM's all-reduce."""
    with LayerHarness(Shape("row", 2, columns, (24,)), [ROWS[row]], torch.bfloat16) as harness:
        harness.start()
        harness.send_all()
        harness.finish()
        harness.check()
        assert harness.engine[0].quant_method.runs_a_collective == bool(gathered)
        assert [shape[1] for shape in harness.ranks.gathers] == gathered
        assert len(harness.ranks.exchanges) == len(gathered) + 1
