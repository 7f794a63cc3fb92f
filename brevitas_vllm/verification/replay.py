"""`brevitas-vllm replay`: runs the op or the workload of a failure file on this machine's vLLM."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engines.job import REPLAYED, REPLAYED_VARIABLE, Job, just
from ..engines.pool import Engines
from ..errors import RefusedError
from ..lockstep.failure_file import WHOLE_WORKLOAD, FailedOp, load_failure
from ..lockstep.recordings.requests import Request
from ..lockstep.workloads import TEXT
from ..methods.departures import CHANGES
from ..numerics.invariance import VARIABLE, wants_invariance
from .verify import verify

_REPLAYER = "brevitas_vllm.replayer.Replayer"
# The suite makes its own models, so it keeps one that has failed in a folder of this name.
SAVED_CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class Replayed:
    op: FailedOp
    is_reproduced: bool
    details: Sequence[str]

    def __str__(self) -> str:
        verdict = "REPRODUCED: it fails here too."
        if not self.is_reproduced:
            verdict = (
                "NOT REPRODUCED: it is right here. Either the fault is fixed, or it needs what the "
                "file lacks: the same engine arguments, the loader, other ranks, or other requests."
            )
        return "\n".join([f"Failure: {self.op.description}", *self.details, verdict])


def _job(op: FailedOp, folder: Path, file: Path, engine_args: Mapping[str, Any]) -> Job:
    """Writes the config of a llama with one block, whose attention has the saved op's shape."""
    ranks, chunks = op.settings.get("ranks", 1), op.settings.get("chunks", [1])
    heads, kv_heads, head_size = ranks, ranks, 64
    if op.op == "attention":
        heads, (kv_heads, head_size) = op.inputs["query"].shape[1], op.inputs["key"].shape[1:]
    length = sum(chunks) + 1
    config = {
        **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size},
        **{"hidden_size": 16 * heads, "intermediate_size": 64 * ranks, "vocab_size": 64 * ranks},
        "max_position_embeddings": length,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    arguments = {"load_format": "dummy", "worker_extension_cls": _REPLAYER, "max_model_len": length}
    arguments |= {"block_size": op.settings["block_size"], "max_num_seqs": 1}
    arguments |= {"max_num_batched_tokens": max(chunks), **engine_args}
    workloads = just(Request([0] * sum(chunks), max_tokens=1), step_tokens=chunks)
    environment = {REPLAYED_VARIABLE: str(file.absolute())}
    return Job(str(folder), op.settings["dtype"], ranks, workloads, arguments, environment)


@contextmanager
def _reading_settings(file: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise RefusedError(f"Cannot read {file}: it lacks {error}.") from None


def _workload_again(op: FailedOp, file: Path, checkpoint: str | None, **options: Any) -> Replayed:
    if not (checkpoint or (beside := file.parent / SAVED_CHECKPOINT).is_dir()):
        raise RefusedError(
            f"The failure in {file} needs the whole model. Name it with --checkpoint."
        )
    if (count := op.settings.get("adapters", 0)) != len(options["lora"]):
        raise RefusedError(f"The failure in {file} had {count} adapters. Name each with --lora.")
    with _reading_settings(file):
        options |= {name: op.settings[name] for name in ("tp", "dtype", "seed")}
        options |= {"workloads": [op.settings["workload"]], "blocks": op.settings["blocks"] or None}
    options["positions"] = op.settings.get("positions")
    if op.settings.get("batch_invariant") and not wants_invariance():
        raise RefusedError(f"The failure in {file} had {VARIABLE}=1. Set that again.")
    if (options["text"] is not None) != (options["workloads"] == [TEXT]):
        raise RefusedError(f"Give --text if and only if the failure in {file} was in your text.")
    # An edited checkpoint can have failed in lockstep only if its edits were accepted.
    # A departure in a layer saves no file, so it is not the failure that is asked about.
    accept = "config", *CHANGES, *op.settings.get("accept", ())
    report = verify(checkpoint or beside, accept=accept, **options)
    if report.problems or not (report.failed or report.compared):
        raise RefusedError(f"The workload cannot run again. {report.verdict}")
    return Replayed(op, not report.passed, [f"Now: {[*report.failures, report.verdict][0]}"])


def replay(
    engines: Engines,
    file: Path,
    engine_args: Mapping[str, Any],
    checkpoint: str | None = None,
    lora: Sequence[str] = (),
    text: str | None = None,
    text_field: str | None = None,
) -> Replayed:
    """Only the file of a whole workload needs a checkpoint, adapters or text."""
    if (op := load_failure(file)).op == WHOLE_WORKLOAD:
        options = {"engine_args": engine_args, "lora": lora, "text": text, "text_field": text_field}
        return _workload_again(op, file, checkpoint, **options)
    with tempfile.TemporaryDirectory() as folder:
        with _reading_settings(file):
            job = _job(op, Path(folder), file, engine_args)
        (by_rank,) = engines.run(job).runs[""].calls(REPLAYED).values()
    saved, now = map(op.compare, (op.engine_output, by_rank[op.settings.get("rank", 0)]))
    details = f"Op: {op.op}, on {engines.platform}", f"Saved: error {saved}", f"Now: error {now}"
    return Replayed(op, not now.ok, details)
