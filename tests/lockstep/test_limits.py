"""The workloads that reach an engine's limits, and those on the rest of a request's life."""

import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.engines import driver
from brevitas_vllm.lockstep.draws import SeveralSamples, scores_of
from brevitas_vllm.lockstep.recordings.requests import Sampling
from brevitas_vllm.lockstep.workloads.limits import Reached
from brevitas_vllm.verification import sizes
from brevitas_vllm.verification.run import (
    as_compared,
    default_reference,
    run_lockstep,
    short_requests,
)
from brevitas_vllm.verification.setup import Setup
from tests.lockstep.test_workloads import FACTS, failed_measures, outcome_of, plan


def steps_of(found):
    """The requests and the tokens of each step, for a plan that needs no chunks."""
    requests, tokens = Counter(), Counter()
    for each in found.requests:
        for step in range(each.arrival, each.arrival + each.max_tokens):
            requests[step] += 1
            tokens[step] += len(each.tokens) if step == each.arrival else 1
    return [(requests[step], tokens[step]) for step in sorted(tokens)]


def test_a_full_plan_has_both_sides_of_the_largest_graph_in_decode_and_in_prefill():
    limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "largest_graph": 512}
    assert steps_of(plan("full", **limits)) == [
        *((1024, 8192), (1024, 1024), (513, 513), (512, 512)),
        *((1, 513), (1, 512)),
    ]


def test_the_verdict_has_each_limit_beside_what_was_reached():
    facts = replace(FACTS, cache_blocks=9000, largest_graph=512, served_model_len=1 << 17)
    assert Reached(4096, frozenset([1, 500, 600, 2048]), 80, 130).describe(facts) == (
        "max_model_len 4,096 of 131,072; max_num_batched_tokens 2,048 of 2,048; max_num_seqs 80 of "
        "256; cache blocks 130 of 9,000; steps of 500 and 600 tokens, where the largest CUDA graph "
        "has 512"
    )


def test_the_engine_has_the_limits_of_vllm_serve_and_each_is_reached(engines, exported):
    """`vllm.LLM` would have steps of 8,192 tokens here."""
    report = outcome_of(engines, exported, ["longest", "full"]).report()
    assert report, str(report)
    assert re.fullmatch(
        r"Limits reached: max_model_len 256 of 256; max_num_batched_tokens 2,048 of 2,048; "
        r"max_num_seqs 256 of 256; cache blocks ([\d,]+) of \1",
        str(report).splitlines()[1],
    )


def test_a_limit_that_was_not_reached_is_named(engines, exported):
    arguments = {"max_num_seqs": 7, "max_num_batched_tokens": 300, "num_gpu_blocks_override": 99}
    setup = Setup(exported, workloads=["longest", "full"], engine_args=arguments, positions=100)
    report = run_lockstep(engines, default_reference(open_checkpoint(exported)), setup).report()
    assert report.setting["Limits reached"] == (
        "max_model_len 100 of 256; max_num_batched_tokens 100 of 300; max_num_seqs 7 of 7; "
        "cache blocks 99 of 99"
    )
    assert "it did not reach max_model_len; --positions goes further" in str(report)
    assert "it did not reach max_num_batched_tokens" in str(report)


def test_the_default_positions_follow_from_the_models_size(source, monkeypatch):
    reference = default_reference(open_checkpoint(source))
    reference, _ = as_compared(reference, short_requests(reference, Setup(source))[-1], 0)

    def positions(given=None):
        return sizes.affordable_scale(reference, None, torch.device("cpu"), given).positions

    assert positions() == 16384
    monkeypatch.setattr(sizes, "_CPU_RECORDING", 1 << 26)
    assert 2100 < positions() < 16384
    monkeypatch.setattr(sizes, "_CPU_RECORDING", 1)
    assert (positions(), positions(50000)) == (2100, 50000)


def test_the_processors_apply_in_vllms_order():
    sampling = Sampling(0.5, logit_bias={0: -3.0}, repetition_penalty=2.0, presence_penalty=0.25)
    sampling = replace(sampling, frequency_penalty=1.0, bad_words=[[1, 1, 3], [2, 1, 4], [1, 5]])
    sampling = replace(sampling, min_tokens=3, stop_token_ids=[6])
    scores = scores_of(torch.full([7], 2.0), torch.arange(7), sampling, [0, 2], [1, 1])
    assert scores.tolist() == [-4.0, -2.5, 2.0, -torch.inf, 4.0, -torch.inf, -torch.inf]


@pytest.mark.parametrize(("logprob", "passes"), [(-0.1, True), (-5.0, False)])
def test_samples_may_be_equal_only_if_they_are_likely(logprob, passes):
    samples = SeveralSamples()
    for answer in [1] * 8, [2] * 8, [1] * 8:
        for index in range(8):
            samples.add([0], answer, index, logprob)
    assert samples.compare().ok == passes


@pytest.fixture(scope="module")
def runs(engines, source):
    outcome = outcome_of(engines, source, ["reused", "penalized"])
    assert outcome.report().compared == ["reused", "penalized"]
    assert outcome.report(), str(outcome.report())
    return outcome.runs


def asking_for(name, change):
    """The engine's answers then look as if it had got this setting wrong."""

    def changed(request):
        if name not in request.sampling.processors:
            return request
        value = change(getattr(request.sampling, name))
        return replace(request, sampling=replace(request.sampling, **{name: value}))

    return changed


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("repetition_penalty", lambda value: value * 1.3),
        ("presence_penalty", lambda value: value * 1.5),
        ("frequency_penalty", lambda value: value * 1.3),
        ("logit_bias", lambda bias: {token: 0.7 * value for token, value in bias.items()}),
        ("bad_words", lambda words: words[:1]),
        ("min_tokens", lambda count: count + 1),
    ],
)
def test_the_sampler_is_held_to_each_processor(runs, name, change):
    assert any(
        name in each for each in failed_measures(runs["penalized"], asking_for(name, change))
    )


@pytest.mark.parametrize(
    ("change", "measure"),
    [
        (lambda tops: tops[1:] + tops[:1], "the prompt's log-probabilities"),
        (lambda tops: tops[:-1], "the prompt's log-probabilities that are missing"),
    ],
)
def test_a_prompts_log_probabilities_are_held_to_their_logits(runs, change, measure):
    def changed(request):
        return replace(request, prompt_logprobs=change(list(request.prompt_logprobs)))

    assert measure in failed_measures(runs["penalized"], changed)


def test_an_answer_may_not_end_early_unless_it_was_aborted(runs):
    measures = failed_measures(runs["reused"], lambda x: replace(x, max_tokens=x.max_tokens + 1))
    assert measures == {"answers that end at the wrong token"}


def test_an_answer_crosses_a_cache_block_that_is_longer_than_itself():
    first = plan("decoded", block_size=528).requests[0]
    assert len(first.tokens) < 528 < len(first.tokens) + first.max_tokens


def test_a_step_has_room_for_a_chunk_of_a_scan_that_needs_aligned_ones():
    scheduler = SimpleNamespace(
        prefill_chunk_alignment=64, running=[1, 2], max_num_scheduled_tokens=0
    )
    core = SimpleNamespace(engine_core=SimpleNamespace(scheduler=scheduler))
    budgets = []
    engine = SimpleNamespace(
        engine_core=core, step=lambda: budgets.append(scheduler.max_num_scheduled_tokens) or []
    )
    for tokens in 16, 700:
        driver._step(SimpleNamespace(llm_engine=engine), tokens)
    assert budgets == [66, 700]


@pytest.mark.full
def test_a_pipeline_gets_a_full_step_and_runs_a_request_alone(engines, exported):
    arguments = {"pipeline_parallel_size": 2, "max_num_batched_tokens": 8192}
    report = outcome_of(engines, exported, ["full", "reused", "invariant"], **arguments).report()
    assert report, str(report)
    assert report.compared == ["full", "reused", "invariant"]
    assert not report.coverage["full"].gaps
