"""The table of workloads. Each drives an engine into one regime, and proves that it got there.

To add one, write a function for its plan and one for its proof, and add a row here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..recordings.engine_run import EngineRun
from . import invariant, lifecycle, limits, plans, regimes, server
from .base import Coverage, EngineFacts, Plan, Prompts
from .server import OnServer


@dataclass(frozen=True)
class Workload:
    about: str
    # A plan that fits the engine, or the reason why none does.
    plan: Callable[[Prompts, EngineFacts], Plan | str]
    coverage: Callable[[EngineRun, EngineFacts], Coverage]
    on_server: OnServer | None = None


SHORT, LONGEST, INVARIANT = "short", "longest", "invariant"
TEXT, SPECULATIVE = "text", "speculative"
WORKLOADS = {
    SHORT: Workload(
        "three prompts in steps that mix prefill and decode, with an image if the model takes one",
        plans.short,
        regimes.short,
    ),
    "long": Workload(
        "thousands of tokens in chunked prefill and then decode, past any sliding window and past "
        "the original length of a scaled rotary embedding",
        plans.long,
        regimes.long,
        OnServer(plans.long, server.long_coverage),
    ),
    "crowded": Workload(
        "more than 64 requests that join and leave, in steps of 1 to over 1,000 tokens",
        plans.crowded,
        regimes.crowded,
        OnServer(plans.crowded, server.crowded_coverage, needs_batches=True),
    ),
    "prefix": Workload(
        "prefix cache hits, with prompts that part inside a block and at its edge",
        plans.prefix,
        regimes.prefix,
        OnServer(server.prefix, server.prefix_coverage, echo=False),
    ),
    "preempted": Workload(
        "a KV cache that runs out, so that requests are evicted and resumed",
        plans.preempted,
        regimes.preempted,
    ),
    "sampled": Workload(
        "seeded draws at two temperatures, top-k, top-p, min-p and log-probabilities",
        plans.sampled,
        regimes.sampled,
        OnServer(server.sampled, server.sampled_coverage, echo=False, may_be_refused=True),
    ),
    LONGEST: Workload(
        "a request of max_model_len tokens, in full steps",
        limits.longest,
        limits.longest_coverage,
        OnServer(limits.longest, server.longest_coverage, echo=False),
    ),
    "full": Workload(
        "max_num_seqs requests and max_num_batched_tokens tokens in a step, in the cache's last "
        "blocks, and steps on both sides of the largest CUDA graph",
        limits.full,
        limits.full_coverage,
    ),
    "decoded": Workload(
        "answers of hundreds of tokens, across cache blocks and any sliding window",
        lifecycle.decoded,
        lifecycle.decoded_coverage,
        OnServer(server.decoded, server.decoded_coverage, echo=False),
    ),
    "reused": Workload(
        "requests that are aborted or stopped, others in their slots and cache blocks, and several "
        "samples of one prompt",
        lifecycle.reused,
        lifecycle.reused_coverage,
        OnServer(server.reused, server.reused_coverage, echo=False, may_be_refused=True),
    ),
    "penalized": Workload(
        "penalties, logit bias, bad words, min_tokens and the log-probabilities of prompts",
        lifecycle.penalized,
        lifecycle.penalized_coverage,
        OnServer(server.penalized, server.penalized_coverage, echo=False, may_be_refused=True),
    ),
    INVARIANT: Workload(
        "the same requests alone, in a crowd, in other chunks and from the prefix cache, compared "
        "bit for bit",
        invariant.invariant,
        invariant.invariant_coverage,
        OnServer(server.invariant, server.invariant_coverage, echo=False, needs_batches=True),
    ),
    TEXT: Workload(
        "the user's own text, which has outliers and routings that random tokens lack",
        plans.text,
        regimes.text,
        OnServer(plans.text, server.text_coverage),
    ),
    SPECULATIVE: Workload(
        "drafts of speculative decoding, accepted and rejected",
        plans.speculative,
        regimes.speculative,
    ),
}
# Speculation needs an engine of its own, which few users run.
DEFAULT_WORKLOADS = tuple(name for name in WORKLOADS if name != SPECULATIVE)
SERVER_WORKLOADS = tuple(name for name, each in WORKLOADS.items() if each.on_server)
# These need nothing from the user, so the suite runs them.
SEEDED_WORKLOADS = tuple(name for name in WORKLOADS if name != TEXT)
