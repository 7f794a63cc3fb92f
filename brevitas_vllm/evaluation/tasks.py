"""Runs lm-evaluation-harness on an engine that has started. This runs in the engine server."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..utils.patching import replaced_attributes
from .schema import TaskScore


def _scores(results: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, TaskScore]]:
    """The harness names a result `metric,filter`, and its error `metric_stderr,filter`."""
    for task, values in results.items():
        for key, value in values.items():
            metric, comma, variant = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = values.get(f"{metric}_stderr,{variant}")
                name = f"{task} {metric}" + f" {variant}" * (variant != "none")
                yield name, TaskScore(value=value, stderr=None if error == "N/A" else error)


def run_tasks(
    names: Sequence[str], limit: int | None, tokenizer: str, llm: Any
) -> dict[str, TaskScore]:
    """Each name is one of the harness' own, or a YAML file. `tokenizer` is a model's folder."""
    from lm_eval import simple_evaluate
    from lm_eval.models import vllm_causallms
    from lm_eval.tasks import TaskManager

    # Listing the harness' own tasks takes seconds.
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    try:
        manager.load(list(names))
    except Exception as error:  # the harness', the hub's, or that of a data set's reader
        raise RefusedError(
            f"lm-evaluation-harness cannot load --tasks {','.join(names)}: "
            f"{type(error).__name__}: {error}"
        ) from None
    # The harness has no argument for an engine, and would start a second one.
    with replaced_attributes(vllm_causallms, LLM=lambda **_: llm):
        model = vllm_causallms.VLLM(tokenizer)
    found = simple_evaluate(
        model, tasks=list(names), task_manager=manager, limit=limit, log_samples=False
    )
    return dict(_scores(found["results"]))
