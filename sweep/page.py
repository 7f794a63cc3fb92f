"""Generates docs/sweep.md from the results."""

import re
from collections import Counter

from .results import Outcome, Result, Results

_MEANINGS = {
    Outcome.PASSED: "Both presets were exported, and vLLM agreed with the live model.",
    Outcome.REFUSED: "`RefusedError`, which gives the cause.",
    Outcome.FAILS_IN_FLOAT: "The float control fails too, so the failure is vLLM's or the "
    "platform's. The cause is that of the control.",
    Outcome.NOT_BUILT: "transformers cannot build, run or reload the tiny model.",
    Outcome.CRASHED: "An exception in `brevitas_vllm`, in either run, or any exception that the "
    "float control does not excuse.",
    Outcome.WRONG: "A comparison fails, whether or not it would in float too.",
}
_PAGE = """\
<!-- `nox -s sweep` generates this page from sweep/results.json. Its text is in sweep/page.py. -->
# The sweep of model types

```
nox -s sweep
```

builds a tiny model of every text-generation type that both transformers and vLLM know, quantizes
it, exports it and verifies it. It prints a line for each type, and exits with 1 if a type crashed
or was served wrongly.

| Outcome | Types | Meaning |
|---|---|---|
{counts}

These {total} results are from {setting}.

## Options

Each result is saved at once. A run skips the types that have one under the same versions and
platform, and drops results from any others.

| After `nox -s sweep --` | Effect |
|---|---|
| `TYPE ...` | runs just these types, even if they have a result |
| `--again` | also runs the types that did not pass |
| `--fresh` | drops all results first |
| `--jobs N` | runs N types at a time; the default is 2 |
| `--results FILE` | uses FILE in place of `sweep/results.json`, and writes the page to `FILE.md` |

For each type that does not pass, the tracebacks, the failed comparisons and the engine's log are
kept in a temporary folder, whose path is printed.

## What runs

1. `sweep/tiny.py` shrinks the defaults of the type's config class, by rules that go by the names of
   keys. Every kind of block stays, as do experts, MLA and sliding windows. A feature that the
   defaults turn off is not tested. All weights are seeded and uneven.
2. The model goes through `prepare`, a preset with plain rounding and `export`, in float32.
3. vLLM serves the checkpoint, and the `short` workload of [`verify`](verify.md) compares it with
   the live model. W4A16 runs at TP 1, and W8A8 at TP 2 where the model can be split. A model that
   also takes images or sound is compared on text alone.
4. After an exception, the float control runs: the same model as `save_pretrained` writes it, at the
   same TP size. It excuses the exception only if it fails too, and neither by an exception in
   `brevitas_vllm` nor by a refusal. Nothing excuses a failed comparison.

## Results

A type has the outcome of its worse preset. "Quantized" is the share of the decoder's weight
matrices, by size, that the presets quantize: a low one means that its experts stayed in float.

| Type | Outcome | Quantized | Runs | Seconds | Cause |
|---|---|---|---|---|---|
{rows}
"""


def _code(text: str) -> str:
    """A code span holds no markup, but a bar would still end its cell."""
    line = " ".join(text.split()).replace("|", r"\|")
    # A check of the docs' links would take this pair for one.
    line = line.replace("](", "] (")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    space = " " * ("`" in line)
    return line and f"{fence}{space}{line}{space}{fence}"


def _row(name: str, result: Result) -> str:
    share = "" if result.quantized_share is None else f"{result.quantized_share:.0%}"
    runs = ", ".join(
        f"{run.preset.upper()} TP {run.tp}" + f" ({run.outcome})" * (run.outcome != result.outcome)
        for run in result.runs
    )
    cells = _code(name), result.outcome, share, runs, str(result.seconds), _code(result.cause)
    return f"| {' | '.join(cells)} |"


def page(results: Results) -> str:
    counts = Counter(result.outcome for result in results.types.values())
    return _PAGE.format(
        counts="\n".join(f"| {each} | {counts[each]} | {_MEANINGS[each]} |" for each in Outcome),
        total=len(results.types),
        setting=", ".join(f"{key} {_code(value)}" for key, value in results.setting.items()),
        rows="\n".join(_row(*each) for each in sorted(results.types.items())),
    )
