"""`brevitas_vllm.evaluate`: compares served checkpoints with their float model."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ..errors import RefusedError
from ..utils.packages import installed
from ..utils.printing import print_lines
from ..utils.progress import progress_on_stderr
from . import page, table
from .schema import EvaluationReport

if TYPE_CHECKING:
    import torch

_Name = str | os.PathLike[str]


def _names(given: Iterable[_Name] | _Name) -> list[str]:
    return [os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given)]


def evaluate(
    checkpoints: Iterable[_Name] | _Name,
    *,
    text: _Name | None = None,
    text_field: str | None = None,
    original: _Name | None = None,
    tasks: Iterable[_Name] | _Name = (),
    task_limit: int | None = None,
    layers: int = 5,
    tp: int | None = None,
    dtype: "str | torch.dtype | None" = None,
    config: _Name | None = None,
    engine_args: Mapping[str, Any] | None = None,
    report: _Name | None = None,
    out: TextIO | None = None,
) -> EvaluationReport:
    """Serve checkpoints and their float model on vLLM, and compare quality, size and speed.

    The arguments are the options of `brevitas-vllm evaluate`. `text` and `original` default to
    what `quantize` has recorded. `layers` is how many of the layers with most error are listed,
    and 0 skips their ranking. `report` is a folder for the JSON file and the page.
    The table is printed to `out`, which is stderr by default.

    The result has the keys of evaluation.json as attributes. Its `failed` is true if a checkpoint
    was not served, or disagrees with its recorded perplexity. Bad input raises `RefusedError`.
    """
    names, tasks, out = _names(checkpoints), _names(tasks), out or sys.stderr
    if not names:
        raise RefusedError("There is no checkpoint to evaluate. Name at least one.")
    for name, count in ("layers", layers), ("task_limit", task_limit or 0):
        if not isinstance(count, int) or count < 0:
            raise RefusedError(f"{name}: {count!r} is no whole number from 0 on.")
    if report:
        page.FILES.prepare(Path(report))
    if tasks and not installed("lm-eval"):
        raise RefusedError("--tasks needs lm-evaluation-harness. Install the `tasks` extra.")
    # These take seconds to import, which a mistyped option should not wait for.
    from ..engines.pool import Engines
    from ..verification.flags import resolve_flags
    from .inputs import find_inputs
    from .ranking import with_rankings
    from .run import check_flags, run_evaluation

    original, text = (os.fspath(name) if name else None for name in (original, text))
    inputs = find_inputs(names, original, text, text_field)
    with progress_on_stderr() as progress:
        with Engines(progress=progress) as engines:
            flags = resolve_flags(engines, tp, dtype, engine_args or {}, config)
            check_flags(engines, inputs, flags)
            result = run_evaluation(engines, inputs, flags, tasks, task_limit or None)
        # The figures are printed and saved before the ranking, in case that runs out of memory.
        print_lines(table.table_lines(result), out)
        if report:
            page.write_evaluation(result, Path(report), layers)
        if layers:
            progress("Ranking the layers")
            result = with_rankings(result, inputs)
    print_lines(table.closing_lines(result, layers), out)
    if report:
        page.write_evaluation(result, Path(report), layers)
    return result
