"""The tokens and log-probabilities that a request got, given the logits that the engine computed.

vLLM applies the bias and the allowed tokens, then the temperature, min-p, top-k and top-p.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.bounds import closest, compare_likelihoods, logprob_bound
from ..engine_run import EngineRun
from ..findings import Finding
from ..reference import Reference
from ..requests import Sampling
from ..segment_model import SegmentModel
from .base import Site
from .logits import LOGITS, LogitsSite

SAMPLER = "sampler"
# The draws are tested against the distributions whose logits are scaled by each of these.
_OTHER_SCALES = torch.tensor([-4, -2, -1, 1, 2, 4], dtype=torch.float64).div(4).exp2()


@dataclass(frozen=True)
class _Draw:
    row: int  # of the logits that it was drawn from
    token: int
    logprobs: Mapping[int, float] | None
    sampling: Sampling


def _draws(run: EngineRun) -> Iterator[_Draw]:
    """A token comes from the first logits that the engine computed after all tokens before it."""
    with_logits = set(torch.cat(list(run.logit_rows)).tolist())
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
    for request_id, request in run.requests.items():
        for index, token in enumerate(request.answer):
            row = first_rows[request_id, len(request.tokens) + index - 1]
            logprobs = request.logprobs[index] if index < len(request.logprobs) else None
            yield _Draw(row, token, logprobs, request.sampling)


def _scores(logits: Tensor, sampling: Sampling) -> Tensor:
    """The logits after the bias, the allowed tokens and the temperature."""
    scores = logits.clone()
    for token, bias in (sampling.logit_bias or {}).items():
        scores[token] += bias
    if allowed := sampling.allowed_token_ids:
        scores, kept = torch.full_like(scores, -torch.inf), scores[allowed]
        scores[allowed] = kept
    return scores / (sampling.temperature or 1.0)


def _check_token(draw: _Draw, scores: Tensor, bound: float) -> Iterator[tuple[str, float, float]]:
    """Tokens that tie are all allowed, since a sampler may keep any of them."""
    sampling, score = draw.sampling, scores[draw.token]
    yield "tokens that are not allowed", float(score == -torch.inf), 0
    if not sampling.temperature:
        yield "greedy tokens that are not the likeliest", float(score < scores.max()), 0
        return
    if sampling.min_p:
        lowest = scores.max() + torch.tensor(sampling.min_p).double().log()
        yield "below min-p", max(0.0, float(lowest - score)), bound
        scores = scores[scores >= lowest - bound]
    if 0 < sampling.top_k < len(scores):
        yield "tokens outside top-k", float((scores > score).sum() >= sampling.top_k), 0
        scores = scores[scores >= scores.topk(sampling.top_k).values[-1]]
    if sampling.top_p < 1:
        likelier = float(scores.softmax(0)[scores > score].sum())
        yield "beyond top-p", max(0.0, likelier - sampling.top_p), bound


def _check_logprobs(
    draw: _Draw, values: Tensor, bound: float
) -> Iterator[tuple[str, float, float]]:
    returned, count = draw.logprobs or {}, draw.sampling.logprobs or 0
    expected = values[list(returned)]
    errors = (torch.tensor(list(returned.values()), dtype=torch.float64) - expected).abs()
    yield "log-probabilities", float(errors.max()) if returned else 0.0, bound
    likeliest = values.topk(count).values
    complete = torch.equal(expected.sort(descending=True).values[:count], likeliest)
    yield "log-probabilities that are missing", float(not (complete and draw.token in returned)), 0


def _log_ratios(scores: Tensor, token: int) -> Tensor:
    """How much likelier the token is under each of the other distributions, as a logarithm."""
    others = scores * _OTHER_SCALES[:, None]
    return others[:, token] - others.logsumexp(1) - (scores[token] - scores.logsumexp(0))


class SamplerSite(Site):
    kind = "sampler"

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        yield cls(SAMPLER, run, required=False)

    def check_calls(self) -> Iterator[Finding]:
        """It needs only the logits, which their own site requires."""
        return iter(())

    def compare(self, model: SegmentModel) -> Iterator[Finding]:
        recorded, mode = LogitsSite(LOGITS, self.run, required=True), self.run.logprobs_mode
        rank = min(recorded.first_calls)
        results: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
        ratios: dict[float, list[tuple[int, Tensor]]] = defaultdict(list)
        seeded: dict[tuple[str, int], tuple[Tensor, int]] = {}
        for draw in _draws(self.run):
            step, sampling = int(self.run.step_of[draw.row]), draw.sampling
            index = torch.searchsorted(recorded.rows(step), draw.row)
            logits = recorded.calls[step][rank].output[index]
            scores = _scores(logits.double(), sampling)
            bound = float(logprob_bound(torch.stack([logits.double(), scores])).max())
            checks = list(_check_token(draw, scores, bound))
            if sampling.logprobs is not None and mode.startswith("raw"):
                values = logits.double() if mode == "raw_logits" else logits.double().log_softmax(0)
                checks += _check_logprobs(draw, values, bound)
            key = repr(sampling), int(self.run.position_of[draw.row])
            if sampling.seed is not None and key in seeded:
                # This repeats another request's seed, so it is no independent draw.
                if torch.equal(seeded[key][0], logits):
                    checks += [("other tokens from one seed", draw.token != seeded[key][1], 0)]
            elif sampling.temperature and sampling.draws_from_all:
                ratios[sampling.temperature].append((draw.row, _log_ratios(scores, draw.token)))
            seeded.setdefault(key, (logits, draw.token))
            for measure, error, allowed in checks:
                results[measure].append((draw.row, error, allowed))
        for measure, triples in results.items():
            rows, errors, bounds = torch.tensor(triples, dtype=torch.float64).T
            yield self.finding("result", measure, rows.long(), [rank], closest(errors, bounds))
        for temperature, pairs in ratios.items():
            distance = compare_likelihoods(torch.stack([ratio for _, ratio in pairs]).sum(0))
            measure = f"misfit of {len(pairs)} draws at temperature {temperature:g}"
            step = int(self.run.step_of[pairs[0][0]])
            yield Finding(
                self.name, self.kind, "result", measure, step, (rank,), distance, self.run.workload
            )
