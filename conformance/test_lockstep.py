"""The engine against the live Brevitas forward, through prefill and decode."""

import pytest

from brevitas_vllm.lockstep.findings import LOGITS
from brevitas_vllm.models.names import block_of
from brevitas_vllm.models.preparation import expert_blocks

from .cases import KERNELS
from .results import MEASURED, MismatchError

# Layers that vLLM does not split, or whose KV heads it may copy.
ON_EVERY_RANK = (
    *("k_proj", "v_proj", "project_in", "project_out"),
    *("q_a_proj", "kv_a_proj_with_mqa", "shared_expert_gate"),
)


@pytest.fixture
def assert_within_bounds(request):
    """Fails unless each of these layers was compared, and stayed within its bounds."""

    def assert_within_bounds(outcome, layers):
        # A broken recording leaves nothing to compare, and a router belongs to no row.
        judged = layers | {f.layer for f in outcome.findings if f.stage == "routing"}
        findings = [f for f in outcome.findings if f.layer in judged or f.stage == "call"]
        failures = [finding for finding in findings if not finding.ok]
        request.node.stash[MEASURED] = {
            "share": max((finding.distance.share for finding in findings), default=None),
            "layer": failures[0].layer if failures else None,
        }
        if failures:
            more = [f"and {len(failures) - 8} more"] if len(failures) > 8 else []
            raise MismatchError("\n".join([*map(str, failures[:8]), *more]))
        assert layers
        assert {f.layer for f in findings if f.stage in ("output", "result")} == set(layers)

    return assert_within_bounds


def test_control(engine_cache, case, assert_within_bounds):
    """The same architecture with no quantization, so a failure here is not the plugin's."""
    assert_within_bounds(engine_cache.control(case), {LOGITS})


def test_declared_difference(engine_cache, case):
    """Once vLLM computes what transformers does, the table must stop saying otherwise."""
    assert not all(
        finding.ok for finding in engine_cache.control(case, vllm_modules=False).findings
    )


def test_checkpoint(engine_cache, case, assert_within_bounds):
    """Lockstep itself fails a layer that never ran, but not an expert that no token chose."""
    outcome = engine_cache.verify(case)
    assert_within_bounds(
        outcome, {f.layer for f in outcome.findings if f.stage in ("output", "result")}
    )


def test_handler(engine_cache, case, handler, assert_within_bounds):
    run = engine_cache.run(case)
    assert_within_bounds(
        run.outcome, {name for name, handlers in run.handlers.items() if handler in handlers}
    )


def test_rows(engine_cache, case, row, assert_within_bounds):
    run = engine_cache.run(case)
    layers = run.layers_of(row)
    if row == "float":
        # These are part of the stretches between the others.
        assert layers
        assert not layers & run.checkpoint.layers.keys()
        layers = {*run.checkpoint.layers, LOGITS}
    assert_within_bounds(run.outcome, layers)


def test_logits(engine_cache, case, assert_within_bounds):
    assert_within_bounds(engine_cache.run(case).outcome, {LOGITS})


def test_routing(engine_cache, case):
    """Each block's choice of experts was compared, on every rank."""
    run = engine_cache.run(case)
    blocks = {block_of(name) for name, _ in expert_blocks(run.case_model.model)}
    judged = {(f.layer, *f.ranks) for f in run.outcome.findings if f.stage == "routing" and f.ok}
    assert len(judged) == len(blocks) * case.tp > 0


def test_kernels(engine_cache, case):
    """The kernels that were forced are among those that ran."""
    steps = (
        step for recording in engine_cache.run(case).outcome.recordings for step in recording.steps
    )
    ran = {name for step in steps for call in step.calls.values() for name in call.kernels}
    assert ran >= set(KERNELS[case.kernels])
    assert ("grouped triton_decode" in ran) == (case.kernels == "grouped")
    assert (ran == {"portable"}) == (case.kernels == "portable")


def test_mixed_batches(engine_cache, case):
    """The comparisons covered every rank, and batches that mix requests, prefill and decode."""
    recordings = engine_cache.run(case).outcome.recordings
    assert len(recordings) == case.tp * case.pp
    batches = [step.positions for step in recordings[0].steps]
    assert any(positions.count(0) > 1 for positions in batches)
    decoding = [
        [
            p
            for before, p, after in zip([-9, *batch], batch, [*batch[1:], -9], strict=False)
            if before + 1 != p != after - 1
        ]
        for batch in batches
    ]
    assert any(len(positions) > 1 for positions in decoding)
    assert any(0 < len(some) < len(batch) for some, batch in zip(decoding, batches, strict=True))


def test_packed_weights(engine_cache, case):
    """The ranks together hold what the checkpoint does, so none keeps a decoded or whole copy."""
    run = engine_cache.run(case)
    stored = shared = 0
    # Some of vLLM's models build the embedding and the head in every stage of a pipeline.
    ranks = enumerate(run.outcome.recordings)
    for _, name in {(rank // case.tp, name) for rank, own in ranks for name in own.kernels}:
        on_every_rank = name.endswith(ON_EVERY_RANK)
        if name in run.checkpoint.layers:
            tensors = run.checkpoint.load(name).tensors
        else:  # a float member of a fused layer
            tensors = {"weight": run.checkpoint.weights.read(f"{name}.weight")}
        for suffix, tensor in tensors.items():
            stored += tensor.nbytes
            shared += tensor.nbytes * (on_every_rank or suffix not in ("weight", "weight_packed"))
    held = sum(recording.weight_bytes for recording in run.outcome.recordings)
    assert stored - shared <= held <= 1.05 * (stored + (case.tp - 1) * shared)
