"""Experts in one call of the CPU's loops."""

from dataclasses import replace

import pytest
import torch

from brevitas_vllm.kernels.base import Grouping, Routing, values_of
from brevitas_vllm.kernels.cpu import experts as cpu
from brevitas_vllm.kernels.cpu.matmul import CpuDecode, CpuW8A8
from brevitas_vllm.kernels.experts import CPU_STEPS
from brevitas_vllm.kernels.gpu.experts import expert_map
from brevitas_vllm.kernels.probe import batch_dependence, experts_fault, matmul_fault
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.numerics.tensors import Quantized
from brevitas_vllm.plugin.in_place import copy_in_place
from brevitas_vllm.vllm_utils.observing import OBSERVER
from brevitas_vllm_fixtures.quantized_scales import QUANTIZED_SCALES
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.kernels.test_kernels import python
from tests.support.kernels.experts import Experts
from tests.support.kernels.layers import CASES, Layer

CPU, KERNELS = torch.device("cpu"), (CpuW8A8, CpuDecode)
# No expert's rows fill whole panels, and the last one has more pairs than one task takes.
EXPERTS, ROWS, COUNTS = 5, 37, (1, 0, 2, 7, 300)


def routed(counts):
    """The expert 5 is on another rank, and -1 marks padding."""
    ids = torch.arange(-1, 6).repeat_interleave(torch.tensor([1, *counts, 3]))
    ids = ids[torch.randperm(len(ids))]
    return ids, cpu.route(ids, expert_map(range(EXPERTS), 6, CPU), EXPERTS)[0]


def rows_of(x, rows):
    return x.of_tokens(rows) if isinstance(x, Quantized) else x[rows]


@pytest.mark.parametrize(("top_k", "threads"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "name", ["w8a8", "w8a8-zero-points", "w8a8-static-zero-point", "w4a16-cut-group", "w4a8"]
)
def test_each_expert_gives_the_bits_of_a_layer_of_its_own(monkeypatch, name, dtype, top_k, threads):
    # Only with batch invariance does `cpu_decode` have one result.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # This splits the rows as for three threads. The pool stays unused, since engines are forked.
    monkeypatch.setattr(cpu, "threads_for", lambda _: threads)
    monkeypatch.setattr("brevitas_vllm.kernels.cpu.threads._parallel", lambda: None)
    layer, (ids, routing) = Layer(KERNELS, CASES[name], dtype, EXPERTS * ROWS), routed(COUNTS)
    kernel, x = layer.kernels[0], layer.random_input(len(ids) // top_k)
    output = kernel(x, None, routing)
    for expert in range(EXPERTS):
        weight = layer.packed.take(slice(expert * ROWS, (expert + 1) * ROWS))
        pairs = (ids == expert).nonzero()[:, 0]
        alone = type(kernel)(weight, layer.case.input)(rows_of(x, pairs // top_k), None)
        assert torch.equal(output[pairs], alone)


def test_a_routing_may_have_padded_blocks():
    """Triton's has, and it goes with these kernels in its interpreter."""
    layer, ids = Layer(KERNELS, CASES["w8a8"], torch.bfloat16, 2 * ROWS), torch.tensor([1, 0, 1])
    slots = [1, 3, 3, 3, 0, 2, 3, 3, 9, 9, 9, 9], [0, 1, 9], [8]
    padded = Routing(2, 4, ids.int(), *(torch.tensor(x, dtype=torch.int32) for x in slots))
    kernel, x = layer.kernels[0], layer.random_input(3)
    expected = kernel(x, None, cpu.route(ids, expert_map(range(2), 2, CPU), 2)[0])
    assert torch.equal(kernel(x, None, padded), expected)


def test_an_input_with_other_rows_than_the_routing_is_refused():
    layer, (_, routing) = Layer(KERNELS, CASES["w8a8"], torch.bfloat16, 5 * ROWS), routed([1] * 5)
    with pytest.raises(ValueError, match="9 pairs for 2 tokens"):
        layer.kernels[0](layer.random_input(2), None, routing)


@pytest.mark.parametrize("pairs", [1, 2])
def test_the_probe_gives_an_expert_one_pair_and_two(pairs):
    class Wrong(CpuDecode):
        def forward(self, x, bias, routing):
            few = routing.expert_of_pair.bincount()[routing.expert_of_pair] == pairs
            return super().forward(x, bias, routing) * (1 + few[:, None]).to(x.dtype)

    weight = Layer((), CASES["w4a16-small-groups"], torch.bfloat16, 8 * ROWS).packed
    assert matmul_fault(CpuDecode, weight, None, Grouping(8, 8)) is None
    assert "error is" in matmul_fault(Wrong, weight, None, Grouping(8, 8))


def test_only_the_padding_makes_a_float_sum_batch_invariant(monkeypatch):
    weight = Layer((), CASES["w4a16-ragged"], torch.float32, EXPERTS * ROWS).packed
    assert "not batch-invariant" in batch_dependence(CpuDecode, weight, None, Grouping(EXPERTS, 2))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert batch_dependence(CpuDecode, weight, None, Grouping(EXPERTS, 2)) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_steps_around_the_experts_pass_their_probe(dtype):
    local_ids, table = expert_map([1, 2, 5], 8, CPU), torch.rand(2, 4).to(dtype)
    assert experts_fault(CPU_STEPS, local_ids, 3, table, (1100, 40), dtype) is None
    wrong = replace(CPU_STEPS, route=lambda ids, *rest: cpu.route(ids.flip(0), *rest))
    assert "wrong experts" in experts_fault(wrong, local_ids, 3, table, (1100, 40), dtype)


@pytest.mark.parametrize(
    "row",
    ["smoothquant", "w8a8", "w4a16", "rotation-smooth", "e4m3-scales", "calibrated-global-scale"],
)
@pytest.mark.full(but=["smoothquant"])
def test_a_block_has_the_values_of_brevitas_after_a_reload(monkeypatch, row):
    old, new = (
        Experts((SCHEMES | FEATURES | QUANTIZED_SCALES)[row], seed=seed) for seed in (0, 10)
    )
    grouped = old.grouped(CPU)
    assert all(own.kernel_names[-1].startswith("grouped cpu_") for own in grouped.matmuls)
    before = [x.data_ptr() for x in grouped.buffers()]
    copy_in_place(grouped, new.grouped(CPU), "experts")
    assert [x.data_ptr() for x in grouped.buffers()] == before
    new.trace(grouped)
    monkeypatch.setattr(OBSERVER, "active", True)
    inputs = new.inputs([[1, 2], [2, 0], [3, 1], [-1, -1], [2, 3]])
    new.check(*inputs, grouped(*inputs))


def check_loops(threads, counts=COUNTS):
    """For a process of its own."""
    torch.set_num_threads(threads)
    for name in "w8a8-zero-points", "w4a16-ragged":
        layer = Layer(KERNELS, CASES[name], torch.bfloat16, EXPERTS * 100)
        (ids, routing), scheme = routed(counts), Scheme(layer.case.weight, layer.case.input)
        output = layer.kernels[0](x := layer.random_input(len(ids)), None, routing)
        for expert, weight in enumerate(layer.weight.chunk(EXPERTS)):
            if len(own := values_of(x)[ids == expert]):
                bound = output_bound(own, weight, None, scheme)
                distances = bound.compare(output[ids == expert], own @ weight.T)
                assert all(distance.ok for distance in distances.values())
    local_ids = expert_map([1, 2, 5], 8, CPU)
    assert experts_fault(CPU_STEPS, local_ids, 3, None, (40_000, 40), torch.bfloat16) is None


@pytest.mark.full
def test_threads_share_the_tasks():
    python("import tests.kernels.test_cpu_experts as t; t.check_loops(3)")


@pytest.mark.full
def test_a_simulated_processor_with_wider_panels_and_amx(tmp_path):
    script = """
        from tests.support.simulated import cpu
        cpu.simulate(cpu.FEATURES + cpu.AMX)
        import tests.kernels.test_cpu_experts as t
        t.check_loops(1, (1, 0, 2, 3, 18))
        assert "ldtilecfg" in cpu.ran and not cpu.registers
    """
    python(script, NUMBA_CACHE_DIR=str(tmp_path))
