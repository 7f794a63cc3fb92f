"""`brevitas_vllm.verify`: proves by lockstep that a real engine computes what a checkpoint says."""

import os
from typing import Any

from transformers import PreTrainedModel

from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.opening import open_checkpoint
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tp_sizes import check_tp
from ..engines.pool import Engines
from ..errors import RefusedError
from ..lockstep.float_reference import float_reference
from ..lockstep.reference import Reference
from .report import Report
from .run import default_reference, run_lockstep


def _live_reference(model: Any, checkpoint: Checkpoint | FloatCheckpoint) -> Reference:
    if isinstance(checkpoint, Checkpoint):
        # Only this case needs Brevitas.
        from ..exporting.live.quant_model import QuantModel
        from ..exporting.live.reference import live_reference

        return live_reference(QuantModel(model), checkpoint)
    if not isinstance(model, PreTrainedModel) or any(
        type(module).__module__.startswith("brevitas.") for module in model.modules()
    ):
        raise RefusedError(
            f"{checkpoint.folder} is a float checkpoint, but the reference is no float model of "
            "transformers. Write a quantized one with `brevitas_vllm.export`, or pass no reference."
        )
    return float_reference(model)


def verify(path: str | os.PathLike[str], reference: Any = None, tp: int = 1) -> Report:
    """Serve a checkpoint on vLLM with `tp` ranks, and compare it layer by layer.

    `path` is a folder or a name on Hugging Face, with a Brevitas checkpoint or a float one.
    `reference` is the live model. Without it, one is rebuilt from the checkpoint, which needs no
    Brevitas. A checkpoint that cannot be served or compared raises `RefusedError`.
    """
    checkpoint = open_checkpoint(path)
    check_tp(checkpoint, tp)
    if reference is None:
        oracle = default_reference(checkpoint)
    else:
        oracle = _live_reference(reference, checkpoint)
    with Engines() as engines:
        return Report(run_lockstep(engines, checkpoint.folder, oracle, tp=tp))
