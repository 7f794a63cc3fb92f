"""The tokens and log-probabilities that a request got, given the engine's own logits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.bounds import closest, compare_likelihoods, logprob_bound
from ..draws import SeveralSamples, check_end, check_token, log_ratios, scores_of, surely_kept
from ..findings import Finding
from ..recordings.engine_run import EngineRun
from ..recordings.requests import Request, Sampling
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site
from .logits import LOGITS, LogitsSite

SAMPLER = "sampler"
# What was measured, the error and its bound.
_Check = tuple[str, float, float]


@dataclass(frozen=True)
class _Draw:
    row: int  # of the logits that it was drawn from
    request: Request
    index: int  # in the answer

    @property
    def token(self) -> int:
        return self.request.answer[self.index]


def _first_rows(run: EngineRun, with_logits: Collection[int]) -> dict[tuple[str, int], int]:
    """By request and position, the first row with logits after all of its tokens up to there."""
    first_rows: dict[tuple[str, int], int] = {}
    for sequence in run.sequences:
        request = run.requests[sequence.request_id]
        pairs = zip(
            sequence.tokens, [*request.tokens, *request.answer], sequence.rows, strict=False
        )
        for position, (token, wanted, row) in enumerate(pairs):
            if token != wanted:  # This is a rejected draft.
                break
            if row in with_logits and position >= sequence.first_own:
                first_rows.setdefault((sequence.request_id, position), row)
    return first_rows


def _draws(run: EngineRun) -> Iterator[_Draw]:
    first_rows = _first_rows(run, set(torch.cat(list(run.logit_rows)).tolist()))
    for request_id, request in run.requests.items():
        for index in range(len(request.answer)):
            yield _Draw(first_rows[request_id, len(request.tokens) + index - 1], request, index)


def _check_logprobs(
    returned: Mapping[int, float], token: int, count: int, logits: Tensor, mode: str
) -> Iterator[_Check]:
    """They must be those of `token` and of the `count` likeliest."""
    values = logits.double() if mode == "raw_logits" else logits.double().log_softmax(0)
    expected, bound = values[list(returned)], float(logprob_bound(logits.double()[None]))
    errors = (torch.tensor(list(returned.values()), dtype=torch.float64) - expected).abs()
    yield "log-probabilities", float(errors.max()) if returned else 0.0, bound
    likeliest = values.topk(count).values
    complete = torch.equal(expected.sort(descending=True).values[:count], likeliest)
    yield "log-probabilities that are missing", float(not (complete and token in returned)), 0


def _check_prompts(run: EngineRun, rank: int) -> Iterator[tuple[int, _Check]]:
    steps = zip(run.rows, run.recordings[rank].steps, strict=True)
    logits = {int(rows[at]): x[0] for rows, step in steps for at, x in step.prompt_logits.items()}
    first_rows = _first_rows(run, logits)
    for sequence in run.sequences if logits else ():
        request = run.requests[sequence.request_id]
        if (count := request.sampling.prompt_logprobs) is None:
            continue
        for position, token in enumerate(request.tokens[1 : len(sequence.rows) + 1]):
            returned = next(iter(request.prompt_logprobs[position:]), {})
            checks: Iterable[_Check] = [("log-probabilities that are missing", 1, 0)]
            if (row := first_rows.get((sequence.request_id, position))) is not None:
                checks = _check_logprobs(returned, token, count, logits[row], run.logprobs_mode)
            for measure, error, bound in checks:
                yield sequence.rows[position], (f"the prompt's {measure}", error, bound)


def _groups(sampling: Sampling) -> list[str]:
    """The draws of each group are tested together."""
    used = {"top-k": sampling.top_k, "top-p": sampling.top_p < 1, "min-p": sampling.min_p}
    truncated = [f"with {name}" for name, is_used in used.items() if is_used]
    return truncated or [f"at temperature {sampling.temperature:g}"]


class SamplerSite(Site):
    kind = "sampler"

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        yield cls(SAMPLER, run, required=False)

    def check_calls(self) -> Iterator[Finding]:
        """It needs only the logits, which their own site requires."""
        return iter(())

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        recorded, mode = LogitsSite(LOGITS, self.run, required=True), self.run.logprobs_mode
        rank = min(recorded.first_calls)
        results: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
        ratios: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        seeded: dict[tuple[str, int], tuple[Tensor, int]] = {}
        samples = SeveralSamples()
        for draw in _draws(self.run):
            step, request = int(self.run.step_of[draw.row]), draw.request
            index, sampling = torch.searchsorted(recorded.rows(step), draw.row), request.sampling
            logits, before = recorded.calls[step][rank].output[index], request.answer[: draw.index]
            scores = scores_of(logits, torch.arange(len(logits)), sampling, request.tokens, before)
            bound = float(logprob_bound(torch.stack([logits.double(), scores])).max())
            checks = list(check_token(sampling, scores, scores[draw.token], bound))
            if sampling.logprobs is not None and mode.startswith("raw"):
                returned = next(iter(request.logprobs[draw.index :]), {})
                checks += _check_logprobs(returned, draw.token, sampling.logprobs, logits, mode)
            if draw.index == len(request.answer) - 1 and request.aborted_at is None:
                checks.append(check_end(sampling, request.answer, request.max_tokens))
            if sampling.n > 1:
                samples.add(
                    request.tokens,
                    request.answer,
                    draw.index,
                    float(scores.log_softmax(0)[draw.token]),
                )
            key = repr(sampling), int(self.run.position_of[draw.row])
            if sampling.seed is not None and sampling.n == 1 and key in seeded:
                # This repeats another request's seed, so it is no independent draw.
                if torch.equal(seeded[key][0], logits):
                    checks += [("other tokens from one seed", draw.token != seeded[key][1], 0)]
            elif sampling.temperature:
                kept, score = surely_kept(scores, sampling, bound), scores[draw.token]
                for group in _groups(sampling) if len(kept) and score >= kept.min() else ():
                    ratios[group].append((draw.row, log_ratios(kept, score)))
            seeded.setdefault(key, (logits, draw.token))
            for measure, error, allowed in checks:
                results[measure].append((draw.row, error, allowed))
        if mode.startswith("raw"):
            for row, (measure, error, allowed) in _check_prompts(self.run, rank):
                results[measure].append((row, error, allowed))
        if distance := samples.compare():
            yield self.finding_of_no_token("result", SeveralSamples.MEASURE, 0, [rank], distance)
        # top-p is applied last, so it also fails after a fault in min-p or top-k.
        for measure, triples in sorted(results.items(), key=lambda item: "top-p" in item[0]):
            rows, errors, bounds = torch.tensor(triples, dtype=torch.float64).T
            yield self.finding("result", measure, rows.long(), [rank], closest(errors, bounds))
        for group, pairs in ratios.items():
            distance = compare_likelihoods(torch.stack([ratio for _, ratio in pairs]).sum(0))
            measure = f"misfit of {len(pairs)} draws {group}"
            step = int(self.run.step_of[pairs[0][0]])
            yield self.finding_of_no_token("result", measure, step, [rank], distance)
