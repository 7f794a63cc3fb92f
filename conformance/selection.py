"""From the suite's options to the cases that it runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.checkpoint.tp_sizes import check_tp, tp_sizes
from brevitas_vllm.errors import RefusedError
from brevitas_vllm_fixtures.models import DTYPES

from .cases import METHODS, OWN, Case, cases_for

# Every tiny model fits these TP sizes. For each larger size, the table names a model that fits.
_SMALL = 1, 2
_FITTING = {3: "llama", 4: "llama", 6: "llama", 8: "llama_wide", 12: "llama", 16: "llama_wide"}


def _moved(case: Case, dtypes: Sequence[str], sizes: Sequence[int]) -> Iterator[Case]:
    """Rather than lose a case, run it in a dtype and at a size that the user has."""
    dtype = case.dtype if case.dtype in dtypes or not dtypes else dtypes[0]
    tp = case.tp if case.tp in sizes or not sizes else max(set(sizes) & set(_SMALL))
    # A kernel case, a recipe or a stored checkpoint is tied to its dtype.
    if dtype == case.dtype or not (case.kernels or case.table in ("recipes", METHODS)):
        yield replace(case, dtype=dtype, tp=tp, expert_parallel=case.expert_parallel and tp > 1)


def _at_size(tp: int, dtypes: Sequence[str]) -> Iterator[Case]:
    if tp not in (*_SMALL, *_FITTING):
        sizes = ", ".join(map(str, (*_SMALL, *_FITTING)))
        raise RefusedError(f"--tp {tp}: the suite's models can be split in {sizes}.")
    for dtype in dtypes or ("fp32", "bf16"):
        yield Case("schemes", _FITTING.get(tp, "llama"), dtype, tp)
        if tp in _FITTING:
            yield Case("features", _FITTING[tp], dtype, tp)


def _own(paths: Sequence[str], sizes: Sequence[int], split_experts: bool) -> Iterator[Case]:
    """A case is named after the last part of its path, so it has that name on any machine."""
    names: dict[str, Path] = {}
    for path in paths:
        checkpoint = open_checkpoint(path)
        folder = checkpoint.folder.resolve()
        name = re.sub(r"\W", "_", Path(path).resolve().name, flags=re.ASCII)
        if names.setdefault(name, folder) != folder:
            raise RefusedError(f"{names[name]} and {folder} would be one case. Rename one.")
        dtype = next(short for short, dtype in DTYPES.items() if dtype == checkpoint.dtype)
        # The sizes are for the whole run, and need not all fit each checkpoint.
        sound = tp_sizes(checkpoint, split_experts=split_experts)
        fitting = [tp for tp in sizes or (1,) if tp in sound]
        if not fitting:
            check_tp(checkpoint, sizes[0], split_experts=split_experts)
        yield from (Case(OWN, name, dtype, tp, folder=folder) for tp in fitting)


def select(option: Any) -> list[Case]:
    dtypes, sizes = option.dtype, option.tp
    if sizes and not set(sizes) & set(_SMALL):
        raise RefusedError("--tp must also list 1 or 2: most of the suite's models fit no other.")
    cases = [new for case in cases_for(full=option.full) for new in _moved(case, dtypes, sizes)]
    cases += [case for tp in sizes for case in _at_size(tp, dtypes)]
    has_control = (x for x in cases if not (x.kernels or x.compiled or x.table == METHODS))
    cases += [case.control for case in has_control]
    split_experts = not dict(option.engine_arg).get("enable_expert_parallel")
    cases += _own(option.checkpoint, sizes, split_experts)
    return [replace(c, seed=seed) for c in dict.fromkeys(cases) for seed in range(option.seeds)]
