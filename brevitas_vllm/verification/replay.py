"""`brevitas-vllm replay`: runs the op of a failure file on this machine's vLLM, with no model."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engines.job import REPLAYED, REPLAYED_VARIABLE, Job, just
from ..engines.pool import Engines
from ..errors import RefusedError
from ..lockstep.failure_file import FailedOp, load_failure
from ..lockstep.requests import Request
from ..numerics.bounds import Distance

_REPLAYER = "brevitas_vllm.engines.replayer.Replayer"


@dataclass(frozen=True)
class Replayed:
    op: FailedOp
    platform: str
    distance: Distance

    def __str__(self) -> str:
        verdict = (
            "NOT REPRODUCED: the op is right here. Either the fault is fixed, or it needs what "
            "the file lacks: the same engine arguments, the loader, other ranks, or other requests."
            if self.distance.ok
            else "REPRODUCED: the op is out of its bound here too."
        )
        saved = self.op.compare(self.op.engine_output)
        lines = [f"Failure: {self.op.description}", f"Op: {self.op.op}, on {self.platform}"]
        return "\n".join([*lines, f"Saved: error {saved}", f"Now: error {self.distance}", verdict])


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


def replay(engines: Engines, file: Path, engine_args: Mapping[str, Any]) -> Replayed:
    op = load_failure(file)
    with tempfile.TemporaryDirectory() as folder:
        try:
            job = _job(op, Path(folder), file, engine_args)
        except KeyError as error:
            raise RefusedError(f"Cannot read {file}: it lacks {error}.") from None
        (by_rank,) = engines.run(job).runs[""].calls(REPLAYED).values()
    return Replayed(op, str(engines.platform), op.compare(by_rank[op.settings.get("rank", 0)]))
