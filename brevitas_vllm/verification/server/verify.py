"""Runs the workloads on a server, and compares its answers with a checkpoint's reference."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from ...checkpoint.dtypes import dtype_name
from ...checkpoint.float_checkpoint import FloatCheckpoint
from ...checkpoint.method_checkpoint import MethodCheckpoint
from ...checkpoint.opening import open_checkpoint
from ...checkpoint.reader import Checkpoint
from ...errors import EngineError, RefusedError
from ...lockstep.recordings.requests import text_tokens
from ...lockstep.references.long_rope import with_long_rope
from ...lockstep.references.reference import Reference
from ...lockstep.workloads import SERVER_WORKLOADS
from ...lockstep.workloads.base import Prompts, UserText, assumed_facts
from ...lockstep.workloads.server import Answer
from ...methods.departures import open_to
from ...models.departures import open_departures
from ...numerics.invariance import wants_invariance
from ...utils.progress import progress_on_stderr
from ..flags import auto_dtype, check_positions, parse_dtype
from ..preflight import accepted, preflight
from ..report import Report, Wording
from ..run import default_reference
from ..sizes import affordable_scale, is_large, row_sampling
from ..user_text import read_user_text, spellings, with_text
from .client import DEFAULT_TIMEOUT, ServerClient
from .draws import check_draws, check_variants
from .scoring import Scorer, has_thresholds, server_scores
from .sensitivity import measure_sensitivity
from .spread import NOISY_RUNS, SPREAD_FACTOR, LogprobFinding, Spread
from .workloads import run_workload

_ONLY_LOCKSTEP = "Verify this checkpoint without --url"
_WORDING = Wording(
    "CONSISTENT",
    "INCONCLUSIVE",
    "comparisons of log-probabilities",
    "This is not lockstep: no layer or code was compared, and a smaller fault would pass.",
)
_BLIND = "the reference's own spread hides even an error of 100% in every layer's scales"
# The API does not name the server's device. Nearly all have these dtypes, and prefer the first.
_USUAL_DTYPES = torch.bfloat16, torch.float16, torch.float32


def _chosen(workloads: Iterable[str] | None) -> list[str]:
    names = list(workloads or ["all"])
    for name in names:
        if name not in (*SERVER_WORKLOADS, "all"):
            choices = ", ".join(SERVER_WORKLOADS)
            raise RefusedError(f"--url has no workload {name!r}. Choose from {choices}, all.")
    return [name for name in SERVER_WORKLOADS if name in names or "all" in names]


def _check_independent_of_batch(checkpoint: Checkpoint | FloatCheckpoint) -> None:
    methods = checkpoint.method_layers.values() if isinstance(checkpoint, MethodCheckpoint) else ()
    sides = [(layer.name, "input") for layer in methods if layer.depends_on_batch]
    attention = checkpoint.attention.values() if isinstance(checkpoint, Checkpoint) else ()
    operands = (layer for each in attention for layer in each.operands.values())
    for layer in (*checkpoint.layers.values(), *operands):
        specs = layer.scheme.activations.items()
        sides += [(layer.name, side) for side, spec in specs if spec.depends_on_batch]
    if sides:
        raise RefusedError(
            f"{sides[0][0]}: its {sides[0][1]} has a dynamic per-tensor scale, which depends on "
            f"the server's batches, and the API does not show those. {_ONLY_LOCKSTEP}."
        )


def _check_answers(answers: Sequence[Answer], vocab_size: int) -> None:
    if (largest := max(int(answer.ids.max()) for answer in answers)) >= vocab_size:
        raise EngineError(
            f"The server has another model: it names token {largest}, and the checkpoint's "
            f"vocabulary has {vocab_size} tokens."
        )
    # No rounding of a log-softmax gives this much.
    if any((answer.logprobs > 0.01).any() for answer in answers):
        raise RefusedError(
            "The server gives positive log-probabilities, so they are probably logits. Serve "
            "with vLLM's default, --logprobs-mode raw_logprobs."
        )


def _departures_left(reference: Reference) -> list[str]:
    layers = reference.method_layers.items()
    names = {x for name, layer in layers for x in open_to(layer, reference.neighbours[name])}
    return sorted({*names, *open_departures(reference.model)} - {*reference.accepted})


def _notes(reference: Reference, has_failed: bool) -> Iterator[str]:
    dtype = reference.model.dtype
    if caveat := reference.architecture.caveat:
        yield caveat
    if names := _departures_left(reference):
        yield (
            f"This checkpoint is open to these departures: {', '.join(names)}. Only lockstep can "
            "tell which the server makes. The reference follows those that --accept names."
        )
    if has_thresholds(reference):
        yield (
            "A last bit can flip this model's activation codes or experts, so its spread is wide. "
            "Only lockstep can see a small fault in it."
        )
    if hasattr(reference.model.config, "vision_config"):
        yield "Only text was compared, no image."
    if has_failed:
        yield "The server must have vLLM's default --logprobs-mode, raw_logprobs."
    if has_failed and dtype != torch.bfloat16:
        yield (
            f"The bounds are those of {dtype_name(dtype)}, and the API does not say what the "
            "server computes in. Give both commands the same --dtype."
        )


def _determinism(variants: Sequence[LogprobFinding]) -> str:
    differing = [each.measure for each in variants if not each.distance.ok]
    return f"a request's log-probabilities had {', '.join(differing) or 'the same bits each time'}"


def check_server(
    reference: Reference,
    server: ServerClient,
    workloads: Sequence[str],
    seed: int,
    progress: Callable[[str], None],
    user_text: UserText | None = None,
    positions: int | None = None,
    spellings: Mapping[int, str] | None = None,
) -> Report:
    config = reference.model.config
    text = config.get_text_config()
    length = server.card.max_model_len or getattr(text, "max_position_embeddings", None)
    if not length:
        raise RefusedError("Neither the server nor config.json gives the longest request's length.")
    reference = with_long_rope(reference, length)
    scorer, spreads, coverage = Scorer(reference), [], {}
    # The reference runs every layer on every token several times, on the CPU.
    sampling = row_sampling(reference, seed) if is_large(reference) else None
    scale = affordable_scale(reference, sampling, torch.device("cpu"), positions)
    facts = replace(assumed_facts(config, length, server.top), positions=scale.positions)
    words = text_tokens(config)
    for name in workloads:
        progress(f"Running {name}")
        prompts = Prompts(words, (), random.Random(f"{seed} {name}"), user_text, spellings or {})
        answers, coverage[name] = run_workload(name, server, config, facts, prompts)
        if answers:
            _check_answers(answers, text.vocab_size)
            progress(f"Measuring the spread of {name}")
            spreads.append(spread := Spread(name, answers, scorer))
            if has_thresholds(reference):
                spread.look_for_rare_flips(server_scores(answers), scorer)
    if not all(spread.is_finite for spread in spreads):
        raise RefusedError(
            f"The reference overflows in {dtype_name(reference.model.dtype)}, so it gives no "
            "bound. Serve and verify in a dtype with a wider range."
        )
    findings = [each for x in spreads for each in x.compare(server_scores(x.answers))]
    findings += [each for x in spreads for each in check_draws(x.workload, x.answers)]
    variants = [each for x in spreads for each in check_variants(x.workload, x.answers)]
    findings += variants * wants_invariance()
    has_failed, sensitivity = not all(each.distance.ok for each in findings), None
    if spreads and not has_failed:
        progress("Planting faults in the reference")
        # A fault that one workload sees fails the whole run, so the cheapest one is enough.
        cheapest = min(spreads, key=lambda x: sum(len(each.tokens) ** 2 for each in x.answers))
        sensitivity = measure_sensitivity(reference, cheapest, scorer)
    dtype = dtype_name(reference.model.dtype)
    reached = max((len(each.tokens) for x in spreads for each in x.answers), default=0)
    setting = {
        "Server": f"{server.url}, model {server.card.id}; up to {length:,} tokens, "
        f"{server.top + 1} log-probabilities at each; taken to be in {dtype}",
        "Limits reached": f"max_model_len {reached:,} of {length:,}; the API shows no other",
        **({"Determinism": _determinism(variants)} if variants else {}),
        "Reference": reference.description,
        "Bounds": f"{SPREAD_FACTOR:g} times the reference's own spread, over {NOISY_RUNS} or more "
        "runs with rounding noise",
    }
    blindness = "" if sensitivity and sensitivity.sees_a_fault else _BLIND
    notes = list(_notes(reference, has_failed))
    return Report(setting, coverage, findings, notes, sensitivity, (), blindness, _WORDING)


def verify_url(
    path: str | os.PathLike[str],
    url: str,
    *,
    model: str | None = None,
    workloads: Iterable[str] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    seed: int = 0,
    timeout: float | None = None,
    accept: Iterable[str] = (),
    text: str | None = None,
    text_field: str | None = None,
    positions: int | None = None,
) -> Report:
    """`model` is the server's name for the checkpoint at `path`, and `dtype` what it serves in."""
    names, asked, accept = _chosen(workloads), parse_dtype(dtype or "auto"), accepted(accept)
    check_positions(positions)
    names, checkpoint = with_text(names, text), open_checkpoint(path, revision)
    _check_independent_of_batch(checkpoint)
    checked = preflight(checkpoint, accept)
    if checked.problems:
        return Report(problems=checked.problems)
    server = ServerClient(url, model, DEFAULT_TIMEOUT if timeout is None else timeout)
    with closing(server), progress_on_stderr() as progress:
        progress("Building the reference")
        served = asked or auto_dtype(checkpoint, _USUAL_DTYPES)
        reference = default_reference(checkpoint, served, accept=accept)
        user_text = read_user_text(text, text_field, checkpoint.folder, reference.model.config)
        words = spellings(checkpoint.folder, reference.model.config)
        verdict = check_server(
            reference, server, names, seed, progress, user_text, positions, words
        )
    return replace(verdict, notes=[*checked.notes, *verdict.notes])
