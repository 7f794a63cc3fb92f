"""The table of workloads. Each drives an engine into one regime, and proves that it got there.

To add one, write its plan in `plans.py` and its proof in `regimes.py`, and add a row here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..recordings.engine_run import EngineRun
from . import plans, regimes, server
from .base import Coverage, EngineFacts, Plan, Prompts
from .server import OnServer


@dataclass(frozen=True)
class Workload:
    about: str
    # A plan that fits the engine, or the reason why none does.
    plan: Callable[[Prompts, EngineFacts], Plan | str]
    coverage: Callable[[EngineRun, EngineFacts], Coverage]
    on_server: OnServer | None = None


SHORT, SPECULATIVE = "short", "speculative"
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
    SPECULATIVE: Workload(
        "drafts of speculative decoding, accepted and rejected",
        plans.speculative,
        regimes.speculative,
    ),
}
# Speculation needs an engine of its own, which few users run.
DEFAULT_WORKLOADS = tuple(name for name in WORKLOADS if name != SPECULATIVE)
SERVER_WORKLOADS = tuple(name for name, each in WORKLOADS.items() if each.on_server)
