"""Times prefill and decode, for one request at a time. This runs in the engine server."""

from statistics import median
from time import perf_counter
from typing import Any

from .schema import Speed

_PREFILLED, _DECODED, _SHORT_PROMPT, _REPEATS = 512, 32, 8, 5


def _seconds(llm: Any, prompt: list[int], decoded: int) -> tuple[float, float]:
    """Until the first token, and from there to the last."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        max_tokens=1 + decoded, temperature=0, ignore_eos=True, detokenize=False
    )
    engine, start, first = llm.llm_engine, perf_counter(), None
    engine.add_request(str(start), {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        if engine.step():
            first = first or perf_counter()
    assert first
    return first - start, perf_counter() - first


def measure_speed(window: list[int], llm: Any) -> Speed:
    prompt = window[:_PREFILLED]
    # The median leaves out a first run that has to warm up.
    prefill = median(_seconds(llm, prompt, 0)[0] for _ in range(_REPEATS))
    decode = median(_seconds(llm, window[:_SHORT_PROMPT], _DECODED)[1] for _ in range(_REPEATS))
    return Speed(prefill=len(prompt) / prefill, decode=_DECODED / decode)
