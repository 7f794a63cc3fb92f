"""What an OpenAI-compatible server answers, checked and turned into tensors."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import BaseModel, Field, StringConstraints

from ...lockstep.workloads.server import Answer

# JSON has no infinity, so the API gives this for any lower log-probability.
LOWEST_LOGPROB = -9999.0
_TOKEN_PREFIX = "token_id:"
_Token = Annotated[str, StringConstraints(pattern=f"^{_TOKEN_PREFIX}[0-9]{{1,9}}$")]


class ModelCard(BaseModel):
    id: str
    max_model_len: Annotated[int, Field(gt=0)] | None = None
    parent: str | None = None  # An adapter has the name of its base model here.


class ModelCards(BaseModel):
    data: list[ModelCard]


class _Logprobs(BaseModel):
    tokens: list[_Token]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[_Token, float] | None]


class _Entry(BaseModel):
    logprob: float


class _Choice(BaseModel):
    index: int
    logprobs: _Logprobs
    # These are vLLM's own. Each position of the prompt has its token and the likeliest ones, by id.
    token_ids: list[int] | None = None
    prompt_logprobs: list[dict[Annotated[int, Field(ge=0, lt=10**9)], _Entry] | None] | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens_details: _PromptDetails | None = None


class CompletionBody(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None


def _id(token: str) -> int:
    return int(token.removeprefix(_TOKEN_PREFIX))


def _with_prompt(choice: _Choice, prompt: list[int]) -> _Logprobs:
    """From 0.36 on, vLLM has the log-probabilities of an echoed prompt only in its own field."""
    given = choice.logprobs
    if not choice.prompt_logprobs or len(given.tokens) != len(choice.token_ids or ()):
        return given
    names = [f"{_TOKEN_PREFIX}{token}" for token in prompt]
    tops = [
        {f"{_TOKEN_PREFIX}{token}": entry.logprob for token, entry in (position or {}).items()}
        for position in choice.prompt_logprobs
    ]
    own = (top.get(name) for name, top in zip(names, tops, strict=False))
    return _Logprobs(
        tokens=[*names, *given.tokens],
        token_logprobs=[*own, *given.token_logprobs],
        top_logprobs=[*tops, *given.top_logprobs],
    )


def _answer(choice: _Choice, prompt: list[int], echo: bool, top: int, cached: int | None) -> Answer:
    given = _with_prompt(choice, prompt) if echo else choice.logprobs
    tokens = [*([] if echo else prompt), *map(_id, given.tokens)]
    if tokens[: len(prompt)] != prompt:
        raise ValueError("it echoes another prompt than it was sent")
    if len(tokens) == len(prompt):
        raise ValueError("it has no decoded token")
    if not len(given.tokens) == len(given.token_logprobs) == len(given.top_logprobs):
        raise ValueError("its tokens and log-probabilities differ in number")
    entries = list(zip(given.tokens, given.token_logprobs, given.top_logprobs, strict=True))
    ids, logprobs = [], []
    # Nothing predicts a prompt's first token, so that has no log-probability.
    for token, logprob, others in entries[1:] if echo else entries:
        likeliest = sorted((others or {}).items(), key=lambda entry: -entry[1])[:top]
        if logprob is None or len(likeliest) < top:
            raise ValueError("it lacks log-probabilities that were asked for")
        ids.append([_id(token), *(_id(other) for other, _ in likeliest)])
        logprobs.append([logprob, *(value for _, value in likeliest)])
    return Answer(tokens, len(prompt), torch.tensor(ids), torch.tensor(logprobs), cached)


def read_answers(body: bytes, prompts: Sequence[list[int]], echo: bool, top: int) -> list[Answer]:
    """Raises `ValueError` unless the body has `top` likeliest tokens wherever it should."""
    completion = CompletionBody.model_validate_json(body)
    choices = sorted(completion.choices, key=lambda choice: choice.index)
    if len(choices) != len(prompts):
        raise ValueError(f"it has {len(choices)} choices for {len(prompts)} prompts")
    details = completion.usage.prompt_tokens_details if completion.usage else None
    cached = details.cached_tokens if details else None
    pairs = zip(choices, prompts, strict=True)
    return [_answer(choice, prompt, echo, top, cached) for choice, prompt in pairs]
