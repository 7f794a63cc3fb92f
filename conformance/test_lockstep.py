"""The engine against the live Brevitas forward, through prefill and decode."""

from dataclasses import replace

import pytest
import torch

from brevitas_vllm import RefusedError
from brevitas_vllm.lockstep.compare import lockstep
from brevitas_vllm.lockstep.references.runner import routing_blocks
from brevitas_vllm.lockstep.sites.logits import LOGITS
from brevitas_vllm.lockstep.sites.router import rows_routed_to
from brevitas_vllm.lockstep.sites.sampler import SAMPLER
from brevitas_vllm.lockstep.workloads import SHORT
from brevitas_vllm.models.names import block_of, expert_of

from .assertions import check_findings, findings_for
from .cases import KERNELS

# Layers that vLLM does not split, or whose KV heads it may copy.
ON_EVERY_RANK = (
    *("k_proj", "v_proj", "project_in", "project_out"),
    *("q_a_proj", "kv_a_proj_with_mqa", "shared_expert_gate"),
    *("fc1_latent_proj", "fc2_latent_proj", "per_layer_input_gate", "per_layer_projection"),
)


@pytest.fixture
def assert_within_bounds(request):
    """Fails unless each of these layers was compared, and stayed within its bounds."""

    def assert_within_bounds(outcome, layers):
        check_findings(request.node, list(findings_for(outcome.findings, layers)), layers)

    return assert_within_bounds


def layers_that_ran(outcome):
    """The reference's layers, but for experts that no token chose, and the logits."""

    def ran(name):
        if (expert := expert_of(name)) is None:
            return True
        routed = (rows_routed_to(run, block_of(name), expert) for run in outcome.runs.values())
        return any(len(rows) for by_step in routed for rows in by_step)

    return {*filter(ran, outcome.reference.layers), LOGITS}


def test_control(request, engine_cache, case):
    """The same architecture with no quantization, so a failure here is not the plugin's."""
    outcome = engine_cache.control(case)
    # Another platform may fuse a float layer into a kernel, where it cannot be recorded.
    shows_all = engine_cache.engines.platform.name == "ReferencePlatform"
    needed = layers_that_ran(outcome) if shows_all else {LOGITS}
    # In float, vLLM gives this layer each rank's term of the experts' sum, and adds up afterwards.
    needed = {name for name in needed if case.tp == 1 or not name.endswith("fc2_latent_proj")}
    hint = "The float model differs from transformers on its way to the logits."
    check_findings(request.node, outcome.findings, needed, hint)


def test_declared_difference(request, engine_cache, case):
    """The table of departures says that vLLM has another GELU for BLOOM. That must stay true."""
    outcome = engine_cache.control(case)
    check_findings(request.node, outcome.findings, {LOGITS})

    # With transformers' own module, the same recording must fail, and only just after that module.
    unchanged = replace(outcome.reference, accepted=())
    findings = lockstep(unchanged, outcome.runs[SHORT], torch.device("cpu"))
    modules = (n for n, m in unchanged.model.named_modules() if type(m).__name__ == "BloomGelu")
    failures = {(f.site.rpartition(".")[0], f.stage) for f in findings if not f.ok}
    assert failures == {(name.rpartition(".")[0], "input") for name in modules} != set()


def test_checkpoint(request, engine_cache, case):
    outcome = engine_cache.verify(case)
    if outcome.problems:
        raise RefusedError("\n".join(outcome.problems))
    check_findings(request.node, outcome.findings, layers_that_ran(outcome))


def test_handler(engine_cache, case, handler, assert_within_bounds):
    run = engine_cache.run(case)
    assert_within_bounds(
        run.outcome, {name for name, handlers in run.handlers.items() if handler in handlers}
    )


def test_rows(engine_cache, case, row, assert_within_bounds):
    run = engine_cache.run(case)
    layers = run.layers_of(row)
    if row == "float":
        # These layers are not in the manifest. They are part of the ops between the others.
        assert layers
        assert not layers & run.checkpoint.layers.keys()
        layers = {*run.checkpoint.layers, LOGITS}
    assert_within_bounds(run.outcome, layers)


def test_logits(engine_cache, case, assert_within_bounds):
    assert_within_bounds(engine_cache.run(case).outcome, {LOGITS, SAMPLER})


def test_attention(engine_cache, case):
    """Each block's attention was a site of its own. As part of the next op, its bound is wider."""
    outcome = engine_cache.run(case).outcome
    compared = {each.site for each in outcome.findings if each.kind == "attention"}
    if not outcome.runs[SHORT].recordings[0].attention_layers:
        assert engine_cache.engines.platform.name != "ReferencePlatform"
        pytest.skip("this platform has an attention layer of its own, which cannot be recorded")
    assert len(compared) == outcome.reference.model.config.num_hidden_layers


def test_workload(request, engine_cache, case, workload):
    """Every site, in the regime that the workload is for."""
    outcome = engine_cache.run(case).outcome
    coverage = outcome.coverage[workload]
    if workload in outcome.runs:
        needed = {LOGITS, SAMPLER, *outcome.lost_sites(workload)}
        needed |= engine_cache.run(case).checkpoint.operands.keys()
        check_findings(request.node, outcome.findings_of(workload), needed)
    if not coverage.reached:
        # With our own platform and arguments, a regime that is out of reach is our own fault.
        is_ours = engine_cache.engines.platform.name == "ReferencePlatform"
        assert request.config.option.engine_arg or not is_ours, coverage
        pytest.skip(f"the regime was not compared: {coverage}")


def test_routing(engine_cache, case):
    """Each block's choice of experts was compared, on every rank."""
    run = engine_cache.run(case)
    blocks = routing_blocks(run.case_model.model)
    compared = {(f.site, *f.ranks) for f in run.outcome.findings if f.stage == "routing" and f.ok}
    assert len(compared) == len(blocks) * case.tp > 0


def test_kernels(engine_cache, case):
    """The kernels that were forced are among those that ran."""
    steps = engine_cache.run(case).outcome.steps
    calls = (call for step in steps for call in step.calls.values())
    ran = {name for call in calls for name in getattr(call, "kernels", ())}
    assert ran >= set(KERNELS[case.kernels])
    grouped = {"grouped triton_scaled", "grouped triton_decode"}
    assert ran & grouped == (grouped if case.kernels == "grouped" else set())
    assert (ran == {"portable"}) == (case.kernels == "portable")


def test_kv_cache(engine_cache, case):
    """Static FP8 keys and values are cached as their codes, and no others are."""
    run = engine_cache.run(case)
    calls = {name: call for step in run.outcome.steps for name, call in step.calls.items()}
    is_ours = engine_cache.engines.platform.name == "ReferencePlatform"
    for name, layer in run.checkpoint.attention.items():
        cached = calls[f"{name}.key"].cached_as_codes
        # Another platform's back ends may all fail the probe. A quantized softmax runs on ours.
        is_certain = is_ours or "softmax" in layer.operands or cached
        assert cached == (layer.fits_fp8_cache and is_certain), name


def test_mixed_batches(engine_cache, case):
    """The comparisons covered every rank, and batches that mix requests, prefill and decode."""
    recordings = engine_cache.run(case).outcome.runs[SHORT].recordings
    assert len(recordings) == case.tp * case.pp
    batches = [step.scheduled for step in recordings[0].steps]
    decoding = [sum(tokens.count == 1 < tokens.start for tokens in batch) for batch in batches]
    assert any(sum(tokens.start == 0 for tokens in batch) > 1 for batch in batches)
    assert max(decoding) > 1
    assert any(0 < count < len(batch) for count, batch in zip(decoding, batches, strict=True))


def test_packed_weights(engine_cache, case):
    """The ranks together hold what the checkpoint does, so none keeps a decoded or whole copy."""
    run = engine_cache.run(case)
    stored = shared = 0
    # Some of vLLM's models build the embedding and the head in every stage of a pipeline.
    ranks = enumerate(run.outcome.runs[SHORT].recordings)
    for _, name in {(rank // case.tp, name) for rank, own in ranks for name in own.kernels}:
        on_every_rank = name.endswith(ON_EVERY_RANK)
        if name in run.checkpoint.layers:
            tensors = run.checkpoint.load(name).tensors
        else:  # a float logical layer in a fused one
            tensors = {"weight": run.checkpoint.weights.read(f"{name}.weight")}
        for suffix, tensor in tensors.items():
            stored += tensor.nbytes
            shared += tensor.nbytes * (on_every_rank or suffix not in ("weight", "weight_packed"))
    held = sum(recording.weight_bytes for recording in run.outcome.runs[SHORT].recordings)
    assert stored - shared <= held <= 1.05 * (stored + (case.tp - 1) * shared)
