"""The workloads' plans, their proofs of a regime, and the rows of the recordings that they make."""

import random
import re
from dataclasses import replace

import pytest
import torch

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.lockstep.ops import ATTENTION, LINEAR, Expected, OpErrors
from brevitas_vllm.lockstep.recordings.engine_run import EngineRun
from brevitas_vllm.lockstep.recordings.recording import Recording, ScheduledTokens, Step
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.recordings.sampling import ROWS_PER_STEP, RowSampling
from brevitas_vllm.lockstep.recordings.sequences import ScheduleError
from brevitas_vllm.lockstep.sites.sampler import SAMPLER, SamplerSite
from brevitas_vllm.lockstep.workloads import SHORT, TEXT, WORKLOADS
from brevitas_vllm.lockstep.workloads.base import EngineFacts, Prompts, UserText
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.models import tiny_model

FACTS = EngineFacts(4096, 16, 256, 2048, True, True, True, 20, "raw_logprobs", False, "NONE", {})
REGIMES = [name for name in WORKLOADS if name not in (SHORT, TEXT)]


def plan(name, seed=0, **changes):
    prompts = Prompts(
        range(300), [Request([1, 2, 3])], random.Random(seed), UserText(range(99), [1])
    )
    return WORKLOADS[name].plan(prompts, replace(FACTS, **changes))


@pytest.mark.parametrize("name", REGIMES)
def test_a_plan_follows_from_its_seed(name):
    assert plan(name, 1) == plan(name, 1) != plan(name, 2)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("length", [2, 8, 13, 32, 40, 64, 65, 500])
def test_a_plan_fits_the_model_or_says_why_not(name, length):
    if isinstance(found := plan(name, max_model_len=length), str):
        assert length < 64
        assert f"max_model_len is {length}" in found
    else:
        assert all(0 < len(r.tokens) <= length - r.max_tokens for r in found.requests)


def test_the_long_request_passes_each_limit_that_the_reference_can_afford():
    limits = {"window": 4096, "original length": 32768}
    longest = plan("long", max_model_len=1 << 17, limits=limits).requests[-1]
    assert 4096 < len(longest.tokens) < 8192


def run_of(requests, *steps):
    """A step is a list of (request, start, count), and then perhaps the drafts."""
    recorded = []
    for step in steps:
        scheduled, ids = [], []
        for name, start, count, *drafts in step:
            scheduled.append(ScheduledTokens(name, start, count, len(drafts)))
            known = [*requests[name].tokens, *requests[name].answer]
            ids += known[start : start + count - len(drafts)] + drafts
        recorded.append(Step(scheduled, input_ids=ids))
    return EngineRun([Recording(recorded)], requests)


def rows_of(run):
    return [(each.request_id, each.rows, each.first_own) for each in run.sequences]


A, B = Request([1, 2, 3], answer=[4, 5, 6]), Request([1, 2, 9], answer=[7])


def test_a_cache_hit_attends_to_the_rows_of_another_request():
    run = run_of({"a": A, "b": B}, [("a", 0, 3)], [("a", 3, 1), ("b", 2, 1)], [("a", 4, 1)])
    assert rows_of(run) == [("a", [0, 1, 2, 3, 5], 0), ("b", [0, 1, 4], 2)]
    assert str(WORKLOADS["prefix"].coverage(run, FACTS)).startswith("1 requests took 2 tokens")


@pytest.mark.parametrize(("hit", "rows"), [(7, [0, 1, 5]), (8, [3, 4, 5]), (9, [0, 1, 5])])
def test_a_cached_state_has_the_rows_of_the_request_that_stored_it(hit, rows):
    requests = {"a": Request([1, 2, 3]), "twin": Request([1, 2]), "b": Request([1, 2, 9])}
    scheduled = (
        ScheduledTokens("a", 0, 3, state_blocks=(7,)),
        ScheduledTokens("twin", 0, 2, state_blocks=(8,)),
        ScheduledTokens("b", 2, 1, state_blocks=(hit, 10)),
    )
    last = EngineRun([Recording([Step([each]) for each in scheduled])], requests).sequences[-1]
    assert (last.rows, last.state_rows) == ([0, 1, 5], rows)


def test_a_resumed_request_has_new_rows():
    run = run_of({"a": A}, [("a", 0, 3)], [("a", 3, 1)], [("a", 2, 3)])
    assert rows_of(run) == [("a", [0, 1, 2, 3], 0), ("a", [0, 1, 4, 5, 6], 2)]
    assert str(WORKLOADS["preempted"].coverage(run, FACTS)).endswith("computed 2 tokens again")


def test_no_later_token_attends_to_a_rejected_draft():
    request = replace(A, answer=[4, 5, 6, 7])
    run = run_of({"a": request}, [("a", 0, 3)], [("a", 3, 3, 5, 0)], [("a", 5, 1)])
    assert rows_of(run) == [("a", [0, 1, 2, 3, 4, 5], 0), ("a", [0, 1, 2, 3, 4, 6], 5)]
    assert str(WORKLOADS["speculative"].coverage(run, FACTS)) == "1 drafts accepted and 1 rejected"


def test_a_step_that_was_in_flight_when_drafts_ended_the_answer_is_compared_too():
    request = replace(A, answer=[4, 5])
    run = run_of({"a": request}, [("a", 0, 3)], [("a", 3, 3, 5, 8)], [("a", 6, 2, 1)])
    run.recordings[0].steps[2].input_ids = [9, 1]
    assert [each.tokens for each in run.sequences] == [[1, 2, 3, 4, 5, 8, 9, 1]]


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([[("a", 0, 5)], [("b", 3, 1)]], "cached tokens that were never computed"),
        ([[("a", 0, 5)]], "tokens that were never run"),
    ],
)
def test_a_schedule_that_cannot_give_the_answers_is_an_error(steps, problem):
    with pytest.raises(ScheduleError, match=problem):
        rows_of(run_of({"a": A, "b": B}, *steps))


@pytest.mark.parametrize("name", REGIMES)
def test_a_plain_run_reaches_no_regime(name):
    run = run_of({"a": A}, [("a", 0, 3)], [("a", 3, 1)], [("a", 4, 1)])
    assert not WORKLOADS[name].coverage(run, FACTS).reached


def outcome_of(engines, folder, workloads, environment=None, **arguments):
    setup = Setup(folder, 1, 0, workloads, arguments, environment or {})
    return run_lockstep(engines, default_reference(open_checkpoint(folder)), setup)


@pytest.mark.full
def test_the_verdict_says_what_shrank_and_what_was_not_compared(engines, exported):
    limits = {"max_model_len": 80, "max_num_seqs": 4, "enable_prefix_caching": False}
    report = outcome_of(engines, exported, ["long", "crowded", "prefix"], **limits).report()
    compared, left_out = str(report).split("Not compared:")
    assert report.passed
    assert report.compared == ["long", "crowded"]
    assert "it was shrunk to fit max_model_len 80" in compared
    assert "it was shrunk to fit the engine's limits on a batch" in compared
    assert "prefix: the engine has prefix caching off" in left_out
    assert re.search("preempted, sampled, .*: not chosen", left_out)


def test_a_run_that_reaches_no_regime_is_no_pass(engines, exported):
    report = outcome_of(engines, exported, ["prefix"], enable_prefix_caching=False).report()
    assert not report
    assert "this run proves nothing" in str(report)


@pytest.mark.parametrize("extension", ["InGraphs", "InGraphsWithStaleRows"])
def test_the_replay_of_a_simulated_graph_is_recorded_without_its_padding(
    engines, exported, extension
):
    # A simulated graph sees only torch's operators.
    portable, name = (
        {"BREVITAS_VLLM_KERNELS": "portable"},
        f"tests.support.simulated.graphs.{extension}",
    )
    outcome = outcome_of(engines, exported, [SHORT], portable, worker_extension_cls=name)
    assert len(outcome.runs[SHORT].calls("model.layers.0.mlp.down_proj")[0][0].output) == 32
    failures = [(f.site, f.stage) for f in outcome.findings if not f.ok]
    stale = [("model.layers.0.mlp.gate_proj", "input")]
    assert failures[:1] == stale * (extension != "InGraphs")


def test_a_site_that_is_missing_from_one_step_is_named(engines, source):
    outcome = outcome_of(
        engines, source, [SHORT], worker_extension_cls="tests.support.faults.StepUnseen"
    )
    assert len(outcome.lost_sites(SHORT)) == 1
    assert "such as model.layers.1.self_attn.attn were missing" in str(outcome.report())


def test_a_draft_model_that_shares_the_head_changes_no_recording(engines, source):
    outcome = outcome_of(
        engines, source, [SHORT], worker_extension_cls="tests.support.faults.SharesTheHead"
    )
    assert (bool(outcome.report()), outcome.uncompared) == (True, [])


@pytest.mark.parametrize("extension", ["Recorder", "WrongUnlessRecorded"])
def test_a_compiled_engine_is_also_compared_without_the_recorder(engines, source, extension):
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}
    name = f"tests.support.faults.{extension}"
    outcome = outcome_of(engines, source, [SHORT], worker_extension_cls=name, **compiled)
    assert (outcome.uncompared, outcome.coverage["unrecorded"].reached) == ([], True)
    assert len({each.site for each in outcome.findings if each.kind == "norm"}) == 5
    failures = {(f.site, f.unrecorded) for f in outcome.findings_of(SHORT) if not f.ok}
    assert failures == (set() if extension == "Recorder" else {("logits", True)})


def test_long_rope_has_the_factors_that_the_engine_chose(engines, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    shape = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    tiny_model("phi3", torch.float32, **shape).save_pretrained(tmp_path)
    for length in 64, 128:
        report = outcome_of(engines, tmp_path, [SHORT, "long"], max_model_len=length).report()
        assert report, str(report)
        assert ("LongRoPE's long factors throughout" in str(report)) == (length > 64)


@pytest.mark.parametrize(("op", "passes"), [(ATTENTION, True), (LINEAR, False)])
def test_only_an_op_with_attention_allows_for_a_sum_over_its_keys(op, passes):
    errors, row = OpErrors(torch.float32), torch.tensor([0])
    values = torch.ones(1, 8, dtype=torch.float64)
    actual = ((0,), (values * (1 + 50 * 2.0**-24)).float(), slice(None))
    errors.add(Expected(row, values, frozenset([op])), values.float(), [actual], row == 0)
    far, near = (next(errors.compare(torch.tensor([position])))[-1] for position in (2000, 20))
    assert (far.ok, near.ok) == (passes, False)


@pytest.fixture(scope="module")
def sampled(engines, source):
    outcome = outcome_of(engines, source, ["sampled"])
    assert outcome.report().compared == ["sampled"]
    return outcome.runs["sampled"]


def failed_measures(run, change):
    requests = {key: change(request) for key, request in run.requests.items()}
    findings = SamplerSite(SAMPLER, replace(run, requests=requests), required=False).compare(None)
    return {re.sub(r" of \d+ draws", "", finding.measure) for finding in findings if not finding.ok}


def asking_for(name, factor):
    """The engine's answers then look as if it had got this setting wrong."""

    def change(request):
        if (value := getattr(request.sampling, name)) == getattr(Request([]).sampling, name):
            return request
        value = type(value)(value * factor)
        return replace(request, sampling=replace(request.sampling, **{name: value}))

    return change


def with_logprobs(change):
    return lambda request: replace(request, logprobs=list(map(change, request.logprobs)))


@pytest.mark.parametrize(
    ("change", "measure"),
    [
        (asking_for("top_k", 0.5), "tokens outside top-k"),
        (asking_for("top_p", 0.7), "beyond top-p"),
        (asking_for("min_p", 1.5), "below min-p"),
        (asking_for("top_k", 16), "misfit with top-k"),
        (asking_for("top_p", 3), "misfit with top-p"),
        (asking_for("min_p", 0.01), "misfit with min-p"),
        (asking_for("temperature", 0.5), "misfit at temperature 0.25"),
        (asking_for("temperature", 2), "misfit at temperature 1"),
        (asking_for("temperature", 0), "greedy tokens that are not the likeliest"),
        (with_logprobs(lambda top: {k: v + 1e-3 for k, v in top.items()}), "log-probabilities"),
        (with_logprobs(lambda top: dict([*top.items()][:3])), "log-probabilities that are missing"),
    ],
)
def test_the_sampler_is_held_to_each_setting(sampled, change, measure):
    assert failed_measures(sampled, lambda request: request) == set()
    assert measure in failed_measures(sampled, change)


def test_a_sample_of_rows_has_both_ends_of_each_step():
    rows = RowSampling(0).rows(0, 100)
    assert (len(rows.unique()), rows[0], rows[-1]) == (ROWS_PER_STEP, 0, 99)
    assert not torch.equal(rows, RowSampling(0).rows(1, 100))
    assert not torch.equal(rows, RowSampling(1).rows(0, 100))
