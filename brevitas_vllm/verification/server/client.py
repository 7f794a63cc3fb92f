"""Talks to a server through /v1/models and /v1/completions, and names what goes wrong."""

import asyncio
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from ...errors import EngineError, RefusedError
from ...lockstep.recordings.requests import Request
from ...lockstep.workloads.server import Answer
from ...utils.secrets import hidden
from ...utils.validation import first_problem
from .answers import ModelCard, ModelCards, read_answers

KEY_VARIABLE = "VLLM_API_KEY"
DEFAULT_TIMEOUT = 600.0
# Without a Retry-After header, the client waits about 15 seconds in all.
RETRIES = 5
_LIKELIEST_TOKENS = 10
_CAP = re.compile(r"logprobs of \d+, which is greater than max allowed: (\d+)")
# All are sent, since a server takes its defaults from generation_config.json.
_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "n", "min_tokens", "stop_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_BUSY = 429, 503
_KEY_REFUSED = 401, 403
_QUOTED_CHARACTERS = 300
_FIXED_FIELDS = {
    "ignore_eos": True,
    "return_tokens_as_token_ids": True,
    # With this, vLLM can echo a prompt without a tokenizer.
    "return_token_ids": True,
}


class _BusyError(RefusedError):
    """The server still turned a request away after the last retry."""


def _openai() -> Any:
    try:
        import openai
    except ImportError as error:
        raise RefusedError(
            f"--url needs the openai package, which cannot be imported ({error}). Install "
            "brevitas-vllm[url]."
        ) from error
    return openai


def _http_client(openai: Any, timeout: float) -> Any:
    """httpx's own timeouts are for each read, so an answer that drips would never meet them."""
    # Releases of openai use different forks of httpx, and retry only that fork's exceptions.
    httpx = import_module(openai.DefaultAsyncHttpxClient.__base__.__module__.partition(".")[0])

    class ClientWithDeadline(openai.DefaultAsyncHttpxClient):  # type: ignore[misc]
        async def send(self, request: Any, **options: Any) -> Any:
            try:
                async with asyncio.timeout(timeout):
                    # A stream is read only up to its first token.
                    is_stream = b'"stream":true' in request.content
                    return await super().send(request, **options | {"stream": is_stream})
            except TimeoutError:
                raise httpx.ReadTimeout("timed out", request=request) from None

    return ClientWithDeadline()


def base_url(url: str) -> str:
    """The messages do not quote the URL, since a wrong one may have a password."""
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or not re.fullmatch(r"[!-~]+", url):
        raise RefusedError("--url must be an HTTP address, such as http://localhost:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise RefusedError(
            f"--url cannot have a user, a password, a query or a fragment. Put a key in "
            f"{KEY_VARIABLE}."
        )
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}/v1"


def _quoted(text: object) -> str:
    return " ".join(hidden(str(text)).split())[:_QUOTED_CHARACTERS]


def _chosen_card(cards: Sequence[ModelCard], name: str | None) -> ModelCard:
    models = {card.id: card for card in cards if card.parent is None}
    if name is None and len(models) == 1:
        (name,) = models
    if name is not None and name in models:
        return models[name]
    if not models:
        raise RefusedError("The server lists no model.")
    problem = "has several models" if name is None else f"has no base model {name!r}"
    raise RefusedError(
        hidden(f"The server {problem}. Choose with --model from {', '.join(models)}.")
    )


class ServerClient:
    """One served model. Making a client asks the server for its name and its limits."""

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise RefusedError(f"--timeout is {timeout:g}, but must be a positive number.")
        self.url, self._timeout = base_url(url), timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise RefusedError(f"{KEY_VARIABLE} has a character that no HTTP header can hold.")
        openai = _openai()
        # Unless it is told otherwise, the client sends what OPENAI_API_KEY and the like hold.
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            default_headers=dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit),
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=RETRIES,
            http_client=_http_client(openai, timeout),
        )
        self._loop = asyncio.Runner()
        # Blocks that an earlier run left in the prefix cache must not answer for this one.
        self._cache_salt = uuid.uuid4().hex
        # Whether requests had to go one at a time, because the server turned a batch away.
        self.was_throttled = False
        self.top = _LIKELIEST_TOKENS
        self.spellings: Mapping[int, str] = {}  # of the tokens that may be bad words
        try:
            self._ask_for_limits(model)
        except BaseException:
            self.close()
            raise

    def _ask_for_limits(self, model: str | None) -> None:
        with self._naming_errors("models"):
            body = self._loop.run(self._client.get("/models", cast_to=bytes))
            cards = ModelCards.model_validate_json(body).data
        self.card = _chosen_card(cards, model)
        try:
            self._loop.run(self._complete([Request([0], max_tokens=1)], echo=False))
        except RefusedError as error:
            # Only its error message tells a client of the server's --max-logprobs.
            if not (cap := _CAP.search(str(error))):
                raise
            self.top = min(int(cap[1]), self.top)

    def close(self) -> None:
        with self._loop:
            self._loop.run(self._client.close())

    def _status_error(self, where: str, status: int, body: Any) -> Exception:
        said = _quoted(body.get("message", body) if isinstance(body, dict) else body)
        if status in _KEY_REFUSED:
            cause = f"refuses the key in {KEY_VARIABLE}"
            cause = cause if self._key else f"needs an API key. Put it in {KEY_VARIABLE}"
            return RefusedError(f"{where} answered {status}: it {cause}.")
        if status in _BUSY:
            return _BusyError(f"{where} is too busy, or limits our rate ({status}): {said}")
        kind = EngineError if status >= 500 else RefusedError
        return kind(f"{where} answered {status}: {said}")

    @contextmanager
    def _naming_errors(self, route: str) -> Iterator[None]:
        """The causes are left out of the chain, because a server's text may repeat the key."""
        openai, where = _openai(), f"{self.url}/{route}"
        try:
            yield
        except openai.APITimeoutError:
            raise EngineError(
                f"{where} timed out {RETRIES + 1} times, with a --timeout of {self._timeout:g} s."
            ) from None
        except openai.APIConnectionError as error:
            cause = _quoted(error.__cause__ or error)
            raise RefusedError(f"Cannot reach {where}: {cause}") from None
        except openai.APIStatusError as error:
            raise self._status_error(where, error.status_code, error.body) from None
        except ValueError as error:
            cause = first_problem(error) if isinstance(error, ValidationError) else str(error)
            raise RefusedError(
                f"{where} does not answer as vLLM's OpenAI API does: {_quoted(cause)}."
            ) from None

    def _body(self, requests: Sequence[Request], echo: bool) -> dict[str, Any]:
        """For one HTTP request. All of `requests` have the same settings."""
        sampling = (first := requests[0]).sampling
        bias = {str(token): value for token, value in (sampling.logit_bias or {}).items()}
        words = [self.spellings[token] for (token,) in sampling.bad_words or ()]
        return {
            "model": self.card.id,
            "prompt": [request.tokens for request in requests],
            "max_tokens": first.max_tokens,
            "echo": echo,
            "logprobs": self.top,
            "logit_bias": bias or None,
            "cache_salt": self._cache_salt + (first.cache_salt or "").replace(" ", "-"),
            **({"bad_words": words} if words else {}),
            **{name: getattr(sampling, name) for name in _SAMPLING_FIELDS},
            **_FIXED_FIELDS,
        }

    async def _hang_up_on(self, body: Mapping[str, Any]) -> None:
        """Once its first token has come, which makes the server abort it."""
        streamed = {"body": {**body, "stream": True}, "cast_to": object, "stream": True}
        stream_class = _openai().AsyncStream[object]
        async with await self._client.post(
            "/completions", **streamed, stream_cls=stream_class
        ) as s:
            # A busy server turns a stream away only now, and that also ends the request.
            with suppress(_openai().APIError):
                await anext(s, None)

    async def _complete(self, requests: Sequence[Request], echo: bool) -> list[Answer]:
        body, samples = self._body(requests, echo), requests[0].sampling.n
        with self._naming_errors("completions"):
            if requests[0].aborted_at is not None:
                await self._hang_up_on(body)
                return []
            # The client deprecates its own method for this route, but a chat takes no token ids.
            answer = await self._client.post("/completions", body=body, cast_to=bytes)
            asked = [each for each in requests for _ in range(samples)]
            answers = read_answers(answer, [each.tokens for each in asked], echo, self.top)
        return [replace(x, request=request) for x, request in zip(answers, asked, strict=True)]

    async def _unless_busy(self, requests: Sequence[Request], echo: bool) -> list[Answer] | None:
        try:
            return await self._complete(requests, echo)
        except _BusyError:
            return None

    async def _all_at_once(
        self, batches: Sequence[Sequence[Request]], echo: bool
    ) -> list[list[Answer] | None]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._unless_busy(batch, echo)) for batch in batches]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def answers(self, requests: Sequence[Request], echo: bool) -> list[Answer]:
        """Sends all at once. With `echo`, the answers have the prompts' log-probabilities too."""
        by_length = sorted(requests, key=lambda request: -request.max_tokens)
        alike = groupby(by_length, lambda each: replace(each, tokens=[]))
        batches = [list(some) for _, some in alike]
        results = self._loop.run(self._all_at_once(batches, echo))
        answers = [answer for result in results for answer in result or ()]
        pairs = zip(batches, results, strict=True)
        turned_away = [request for batch, result in pairs if result is None for request in batch]
        # A batch that is larger than the server's queue would never be admitted.
        for request in turned_away:
            self.was_throttled = True
            answers += self._loop.run(self._complete([request], echo))
        return answers
