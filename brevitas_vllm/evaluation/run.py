"""Serves the original and then each checkpoint, and puts their figures into one report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.kv_cache import unevaluated_cache
from ..checkpoint.provenance import Losses
from ..checkpoint.reader import Checkpoint
from ..engines.job import Job, Platform, Scale
from ..engines.pool import Engines
from ..errors import EngineError, RefusedError
from ..quantization.windows import summarized
from ..reports.schema import installed_versions
from ..verification.flags import Flags, served_dtype
from . import statistics
from .inputs import EvaluationInputs
from .schema import AgainstOriginal, EvaluatedModel, EvaluationReport, Speed, TaskScore
from .scoring import SAMPLED, TOP, Scores, score_beside, score_original
from .speed import measure_speed
from .tasks import run_tasks

# Tasks get this many positions if the model has them, unless the user sets max_model_len.
_TASK_POSITIONS = 4096
# vLLM's profile of the memory leaves out a prompt's log-probabilities, for which the rest is kept.
_TASK_MEMORY_SHARE = 0.8
# Decode is timed on a request that needs this many.
_FEWEST_POSITIONS = 64
_WEIGHT_FILES = "model.safetensors", "model-*.safetensors", "*.safetensors", "pytorch_model*.bin"


@dataclass(frozen=True)
class _Measured:
    scores: Scores
    speed: Speed
    tasks: dict[str, TaskScore]


def _measure(steps: Sequence[Callable[[Any], Any]], llm: Any) -> _Measured:
    # A task that cannot be loaded is found first, before any long work.
    tasks, scores, speed = (step(llm) for step in steps)
    return _Measured(scores, speed, tasks)


def _no_tasks(llm: Any) -> dict[str, TaskScore]:
    return {}


def _weight_bytes(folder: Path) -> int:
    """A repository may have its weights several times, as in model.fp16.safetensors."""
    groups = (list(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    files = [*next(filter(None, groups), ()), *folder.glob("brevitas/*.safetensors")]
    return sum(file.stat().st_size for file in files)


def _dtype(
    checkpoint: Checkpoint | FloatCheckpoint, platform: Platform, flags: Flags
) -> torch.dtype:
    """A float32 original keeps its dtype too, so that only quantizing separates the models."""
    own = checkpoint.dtype if checkpoint.dtype in platform.dtypes else None
    return served_dtype(checkpoint, platform, flags.dtype or own)


def _needed_length(inputs: EvaluationInputs) -> int:
    """vLLM needs room for one token after a prompt, although it never runs that token."""
    return max(len(inputs.windows[0]) + 1, _FEWEST_POSITIONS)


def _is_too_short(inputs: EvaluationInputs, flags: Flags) -> bool:
    length = flags.max_model_len
    return isinstance(length, int) and 0 < length < _needed_length(inputs)


def _engine_args(
    inputs: EvaluationInputs, flags: Flags, device: str, has_tasks: bool
) -> dict[str, Any]:
    length = max(_needed_length(inputs), min(inputs.positions, _TASK_POSITIONS) * has_tasks)
    is_users = flags.max_model_len is not None and not _is_too_short(inputs, flags)
    ours = {"max_num_batched_tokens": max(length, 2048)}
    ours = {name: value for name, value in ours.items() if name not in flags.file.names}
    # A prefix cache would answer the timed prompts, and the harness' stop words need a tokenizer.
    needed = {"enable_prefix_caching": False, "skip_tokenizer_init": not has_tasks}
    needed_too = {"max_logprobs": TOP + SAMPLED, "logprobs_mode": "raw_logprobs"}
    tokenizer = {"tokenizer": str(inputs.original.folder)} if has_tasks else {}
    long_enough = {} if is_users else {"max_model_len": length}
    return ours | flags.engine_args(device) | needed | needed_too | tokenizer | long_enough


def _quality(original: Scores, own: Scores) -> AgainstOriginal:
    return AgainstOriginal(
        perplexity_ratio=statistics.exp_of_mean(torch.from_numpy(own.losses - original.losses)),
        kl=statistics.mean_of(statistics.kl_divergence(original, own)),
        same_top_token=statistics.mean_of(statistics.has_same_top_token(original, own), most=1),
    )


def _notes(inputs: EvaluationInputs, flags: Flags, platform: Platform) -> Iterator[str]:
    ours = {name: x for name, x in inputs.checkpoints.items() if isinstance(x, Checkpoint)}
    if missing := [name for name in ours if name not in inputs.recorded]:
        yield (
            f"Brevitas' own perplexity on these tokens is not recorded in {', '.join(missing)}. "
            "`quantize --perplexity` records it, but a change of the text or tokenizer outdates it."
        )
    # The values are left out, since one may be a secret such as hf_token.
    if names := sorted({*flags.given_args, *flags.file.names}):
        yield f"Every model was served with your {', '.join(names)}."
    if _is_too_short(inputs, flags):
        yield f"max_model_len was raised, since a window needs {_needed_length(inputs):,}."
    original_dtype = dtype_name(_dtype(inputs.original, platform, flags))
    if unevaluated_cache(flags.kv_cache_dtype, original_dtype, ()):
        yield (
            f"Every model, the original too, had a KV cache in {flags.kv_cache_dtype}. The "
            "recorded perplexities were measured without that option."
        )
    yield from flags.notes()
    for name, checkpoint in ours.items():
        yield from (f"{name}: {note}" for note in checkpoint.notes())
        served, own = dtype_name(_dtype(checkpoint, platform, flags)), dtype_name(checkpoint.dtype)
        if served != own:
            yield f"{name} was served in {served}, but Brevitas evaluated it in {own}."


def check_flags(engines: Engines, inputs: EvaluationInputs, flags: Flags) -> None:
    if flags.revision:
        raise RefusedError(
            "One revision cannot stand for several models. Leave it out, and name a folder with "
            "that revision's files."
        )
    if flags.hf_config_path:
        raise RefusedError(
            "One hf_config_path cannot stand for several models. Leave it out, and put the change "
            "into a copy of each config.json."
        )
    models: list[Checkpoint | FloatCheckpoint] = [inputs.original, *inputs.checkpoints.values()]
    for checkpoint in models:
        flags.check_tp(checkpoint)
        flags.check_quantization(checkpoint)
        _dtype(checkpoint, engines.platform, flags)


def run_evaluation(
    engines: Engines,
    inputs: EvaluationInputs,
    flags: Flags,
    tasks: Sequence[str] = (),
    task_limit: int | None = None,
) -> EvaluationReport:
    platform, windows = engines.platform, inputs.windows
    harness = partial(run_tasks, tasks, task_limit, str(inputs.original.folder))
    arguments = _engine_args(inputs, flags, platform.device, bool(tasks))

    def serve(
        name: str,
        checkpoint: Checkpoint | FloatCheckpoint,
        score: Callable[[Any], Scores],
        recorded: Losses | None,
    ) -> tuple[EvaluatedModel, Scores]:
        engines.progress(f"Serving {name}")
        steps = harness if tasks else _no_tasks, score, partial(measure_speed, windows[0])
        job = Job(
            str(checkpoint.folder),
            dtype_name(_dtype(checkpoint, platform, flags)),
            flags.tp,
            {},
            arguments,
            {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"},
            flags.config,
            only_logits=True,
            # A task has many prompts at once, so on an accelerator vLLM sizes the cache.
            scale=Scale(_TASK_POSITIONS, _TASK_MEMORY_SHARE) if tasks else None,
            script=partial(_measure, steps),
        )
        measured: _Measured = engines.run(job).script_result
        losses = torch.from_numpy(measured.scores.losses)
        return EvaluatedModel(
            name=name,
            dtype=job.dtype,
            bytes=_weight_bytes(checkpoint.folder),
            perplexity=statistics.exp_of_mean(losses),
            speed=measured.speed,
            recorded=statistics.agreement(recorded, summarized(losses)) if recorded else None,
            tasks=measured.tasks,
        ), measured.scores

    before = next((each.original for each in inputs.recorded.values()), None)
    first = partial(score_original, windows)
    original, scores = serve(inputs.original_name, inputs.original, first, before)
    checkpoints, not_served = [], {}
    for name, checkpoint in inputs.checkpoints.items():
        after = inputs.recorded[name].quantized if name in inputs.recorded else None
        try:
            model, own = serve(name, checkpoint, partial(score_beside, scores, windows), after)
        except (EngineError, RefusedError) as error:
            # The other models' figures may have taken hours.
            not_served[name] = str(error)
            continue
        checkpoints.append(model.model_copy(update={"quality": _quality(scores, own)}))
    return EvaluationReport(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        platform=str(platform),
        tp=flags.tp,
        text=inputs.text,
        tokens=len(scores.losses),
        window=len(windows[0]),
        original=original,
        checkpoints=checkpoints,
        not_served=not_served,
        notes=list(_notes(inputs, flags, platform)),
        versions=installed_versions(),
    )
