"""The workloads that take an engine to its own limits, and how far any workload got."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..recordings.engine_run import EngineRun
from ..recordings.requests import Request
from .base import (
    EVERY_QUERY_UP_TO,
    FAR_QUERY_STRIDE,
    Coverage,
    EngineFacts,
    Plan,
    Prompts,
    fitted,
    uneven_lengths,
)

_NEW_TOKENS = 8


def longest(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    length = facts.longest_request
    # A short request decodes beside it throughout, since a back end splits keys by the longest.
    steps = length // facts.max_num_batched_tokens + 1 + _NEW_TOKENS
    requests = [
        Request(prompts.tokens(5), max_tokens=max(1, min(steps, length - 5))),
        Request(prompts.tokens(max(1, length - _NEW_TOKENS)), max_tokens=_NEW_TOKENS),
    ]
    return fitted(facts, Plan(requests))


def _largest_step(facts: EngineFacts) -> int:
    return min(facts.max_num_batched_tokens, facts.positions)


def full(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """One step has all requests and all tokens. Then they decode, and leave."""
    tokens, graph = _largest_step(facts), facts.largest_graph
    count = min(facts.max_num_seqs, tokens)
    around = [size for size in (graph + 1, graph) if graph and size <= tokens]
    running = [count, count, *(size for size in around if size < count)]
    room = max(1, facts.max_model_len - len(running))
    requests = [
        Request(prompts.tokens(length), max_tokens=sum(index < each for each in running))
        for index, length in enumerate(uneven_lengths(tokens, count, prompts, room))
    ]
    # vLLM has other graphs for prefill than for decode. A step apart, no two of these share one.
    for number, size in enumerate(around):
        lengths = uneven_lengths(size, -(-size // room), prompts, room)
        arrival = len(running) + 2 * (number + 1)
        requests += [Request(prompts.tokens(n), max_tokens=1, arrival=arrival) for n in lengths]
    return fitted(facts, Plan(requests, takes_last_blocks_at=[0]))


@dataclass(frozen=True)
class Reached:
    """The most that some workloads did, in each of the sizes that an engine limits."""

    length: int
    step_sizes: frozenset[int]
    requests: int
    cache_blocks: int  # up to the last one that was used

    @classmethod
    def by(cls, runs: Collection[EngineRun]) -> "Reached":
        requests = (each for run in runs for each in run.requests.values() if each.answer)
        steps = [step.scheduled for run in runs for step in run.recordings[0].steps]
        blocks = (block for step in steps for each in step for block in each.new_blocks)
        return cls(
            max((len(each.tokens) + len(each.answer) for each in requests), default=0),
            frozenset(size for run in runs for size in run.step_sizes),
            max(map(len, steps), default=0),
            max(blocks, default=-1) + 1,
        )

    def pairs(self, facts: EngineFacts) -> dict[str, tuple[int, int]]:
        """By vLLM's name for each limit: what was reached, and the limit."""
        tokens = max(self.step_sizes, default=0)
        return {
            "max_model_len": (self.length, facts.served_model_len or facts.max_model_len),
            "max_num_batched_tokens": (tokens, facts.max_num_batched_tokens),
            "max_num_seqs": (self.requests, facts.max_num_seqs),
            "cache blocks": (self.cache_blocks, facts.cache_blocks),
        }

    def _around_the_graph(self, graph: int) -> Iterator[int]:
        yield from sorted(size for size in self.step_sizes if size <= graph)[-1:]
        yield from sorted(size for size in self.step_sizes if size > graph)[:1]

    def describe(self, facts: EngineFacts) -> str:
        parts = [f"{name} {own:,} of {most:,}" for name, (own, most) in self.pairs(facts).items()]
        if facts.memory_share:
            parts[-1] += f", in the {facts.memory_share:.0%} of the memory that the engine got"
        if graph := facts.largest_graph:
            sizes = " and ".join(f"{size:,}" for size in self._around_the_graph(graph))
            parts.append(f"steps of {sizes} tokens, where the largest CUDA graph has {graph:,}")
        return "; ".join(parts)


def _gaps(reached: Reached, facts: EngineFacts, *names: str) -> list[str]:
    pairs = reached.pairs(facts)
    return [f"it did not reach {name}" for name in names if pairs[name][0] < pairs[name][1]]


def longest_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    reached = Reached.by([run])
    summary = f"a request of {reached.length:,} tokens, in steps of up to {max(run.step_sizes):,}"
    if reached.length > EVERY_QUERY_UP_TO:
        summary += f", with attention compared for one query in {FAR_QUERY_STRIDE}"
    gaps = [f"{gap}; --positions goes further" for gap in _gaps(reached, facts, "max_model_len")]
    return Coverage(reached.length >= facts.longest_request, summary, gaps)


def full_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    reached, graph = Reached.by([run]), facts.largest_graph
    tokens = max(reached.step_sizes)
    summary = (
        f"{reached.requests:,} requests at once and a step of {tokens:,} tokens, up to cache "
        f"block {reached.cache_blocks:,}"
    )
    gaps = _gaps(reached, facts, "max_num_batched_tokens", "max_num_seqs", "cache blocks")
    wanted = (size for size in (graph, graph + 1) if graph and size <= _largest_step(facts))
    gaps += [f"no step had {size:,} tokens" for size in wanted if size not in reached.step_sizes]
    is_full = reached.requests >= facts.max_num_seqs or tokens >= _largest_step(facts)
    return Coverage(is_full, summary, gaps)
