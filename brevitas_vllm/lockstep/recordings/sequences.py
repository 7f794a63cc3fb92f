"""Says which token each row of an engine's batches is, and which earlier rows it attends to.

Number the rows of all steps in turn. A position of a request is not the same as a row: after a
prefix cache hit it has none of its own, after a preemption it has two, and a rejected draft has a
row that belongs to no answer. So the rows are put into sequences, which the reference can run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from .recording import ScheduledTokens, Step
from .requests import Request


class ScheduleError(Exception):
    """The engine did not run the requests' tokens, so its rows cannot be named."""

    def __init__(self, problem: str, step: int, rank: int = 0) -> None:
        self.problem, self.step, self.rank = problem, step, rank


@dataclass
class TokenSequence:
    """What the KV cache held for one request, from position 0 on."""

    request_id: str
    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    # The rows before this position were computed for another sequence, and came from the cache.
    first_own: int = 0
    # The rows that gave the recurrent state at `first_own`. A cached state and the cached keys may
    # come from different requests, whose values for the same tokens differ by rounding.
    cached_state_rows: list[int] = field(default_factory=list)

    @property
    def state_rows(self) -> list[int]:
        """What `rows` is to attention, this is to a recurrent layer."""
        return self.cached_state_rows + self.rows[self.first_own :]


def _tokens(scheduled: ScheduledTokens, request: Request, step: Step, row: int) -> list[int]:
    """Drafts are known only from the model's input.

    So are the tokens after an answer's end. A scheduler that runs ahead has one more step in flight
    when accepted drafts finish a request early.
    """
    certain = scheduled.count - scheduled.drafts
    known = [*request.tokens, *request.answer][scheduled.start :][:certain]
    return known + (step.input_ids or [])[row + len(known) : row + scheduled.count]


def _problem(scheduled: ScheduledTokens, request: Request, step: Step, row: int) -> str | None:
    rows, start = slice(row, row + scheduled.count), scheduled.start
    if not request.tokens:
        return "tokens that are in no request"
    if step.input_ids and step.input_ids[rows] != _tokens(scheduled, request, step, row):
        return "other tokens than were scheduled"
    # The patches of an image share positions, so later tokens have smaller ones.
    positions = list(range(start, start + scheduled.count))
    if step.positions and not request.image and step.positions[rows] != positions:
        return "other positions than were scheduled"
    return None


def _with_first_rows(step: Step) -> list[tuple[ScheduledTokens, int]]:
    firsts = accumulate((each.count for each in step.scheduled), initial=0)
    return list(zip(step.scheduled, firsts, strict=False))


def check_inputs(ranks: Sequence[Sequence[Step]], requests: Mapping[str, Request]) -> None:
    """Raise unless each rank's model was given the tokens and positions that were scheduled."""
    for rank, steps in enumerate(ranks):
        if [step.scheduled for step in steps] != [step.scheduled for step in ranks[0]]:
            raise ScheduleError("other batches than the first rank ran", 0, rank)
        for number, step in enumerate(steps):
            for scheduled, row in _with_first_rows(step):
                request = requests.get(scheduled.request_id, Request([]))
                if problem := _problem(scheduled, request, step, row):
                    raise ScheduleError(problem, number, rank)


def _may_share_blocks(first: Request, second: Request) -> bool:
    """Keys and values depend on the adapter, and a salt is there to keep requests apart."""
    return (first.adapter, first.cache_salt) == (second.adapter, second.cache_salt)


def _holds(sequence: TokenSequence, tokens: list[int], count: int) -> bool:
    """Whether it has at least `count` tokens, and begins with these."""
    return len(sequence.tokens) >= count and sequence.tokens[: len(tokens)] == tokens


def find_sequences(steps: Sequence[Step], requests: Mapping[str, Request]) -> list[TokenSequence]:
    """Each row is its own in exactly one of them. They are in the order in which they began."""
    sequences: list[TokenSequence] = []
    latest: dict[str, TokenSequence] = {}
    state_owners: dict[int, TokenSequence] = {}  # by cache block
    rows_before = 0
    for number, step in enumerate(steps):
        # A request can hit blocks that one with an earlier start computes in the same step.
        for scheduled, row in sorted(_with_first_rows(step), key=lambda pair: pair[0].start):
            request_id, start = scheduled.request_id, scheduled.start
            request = requests[request_id]
            cached = [*request.tokens, *request.answer][:start]
            own = latest.get(request_id, TokenSequence(request_id))
            # Where several requests have computed a block, vLLM's prefix cache gives the first's.
            sources = (
                each
                for each in (own, *sequences)
                if _may_share_blocks(requests[each.request_id], request)
                and _holds(each, cached, start)
            )
            if (source := next(sources, None)) is None:
                whose = " with this adapter" * any(each.adapter for each in requests.values())
                raise ScheduleError(f"cached tokens that were never computed{whose}", number)
            state_source, new_blocks = source, scheduled.state_blocks
            if source is not own and new_blocks:
                owner, new_blocks = state_owners.get(new_blocks[0]), new_blocks[1:]
                state_source = next((each for each in sources if each is owner), source)
            if source is not own or not 0 < start == len(own.rows):
                own = TokenSequence(request_id, source.tokens[:start], source.rows[:start], start)
                own.cached_state_rows = state_source.state_rows[:start]
                latest[request_id] = own
                sequences.append(own)
            state_owners |= dict.fromkeys(new_blocks, own)
            own.tokens += _tokens(scheduled, request, step, row)
            own.rows += range(rows_before + row, rows_before + row + scheduled.count)
            if len(own.tokens) < len(own.rows):
                raise ScheduleError("drafts that the recorder did not see", number)
        rows_before += sum(each.count for each in step.scheduled)
    for request_id, request in requests.items():
        if request.aborted_at is not None and not request.answer:
            continue
        # The last token of an answer is never fed to the model.
        fed = [*request.tokens, *request.answer[:-1]]
        if request_id not in latest or latest[request_id].tokens[: len(fed)] != fed:
            raise ScheduleError("tokens that were never run", len(steps))
    return sequences
