"""The tokens and log-probabilities that a request got, given the engine's own logits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.bounds import closest, compare_likelihoods, logprob_bound
from ..draws import check_token, log_ratios, surely_kept
from ..findings import Finding
from ..recordings.engine_run import EngineRun
from ..recordings.requests import Sampling
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site
from .logits import LOGITS, LogitsSite

SAMPLER = "sampler"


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
        for draw in _draws(self.run):
            step, sampling = int(self.run.step_of[draw.row]), draw.sampling
            index = torch.searchsorted(recorded.rows(step), draw.row)
            logits = recorded.calls[step][rank].output[index]
            scores = _scores(logits.double(), sampling)
            bound = float(logprob_bound(torch.stack([logits.double(), scores])).max())
            checks = list(check_token(sampling, scores, scores[draw.token], bound))
            if sampling.logprobs is not None and mode.startswith("raw"):
                values = logits.double() if mode == "raw_logits" else logits.double().log_softmax(0)
                checks += _check_logprobs(draw, values, bound)
            key = repr(sampling), int(self.run.position_of[draw.row])
            if sampling.seed is not None and key in seeded:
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
        # top-p is applied last, so it also fails after a fault in min-p or top-k.
        for measure, triples in sorted(results.items(), key=lambda item: "top-p" in item[0]):
            rows, errors, bounds = torch.tensor(triples, dtype=torch.float64).T
            yield self.finding("result", measure, rows.long(), [rank], closest(errors, bounds))
        for group, pairs in ratios.items():
            distance = compare_likelihoods(torch.stack([ratio for _, ratio in pairs]).sum(0))
            measure = f"misfit of {len(pairs)} draws {group}"
            step = int(self.run.step_of[pairs[0][0]])
            yield self.finding_of_no_token("result", measure, step, [rank], distance)
