"""`brevitas_vllm.verify`: proves by lockstep that a real engine computes what a checkpoint says."""

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.method_checkpoint import MethodCheckpoint
from ..checkpoint.opening import open_checkpoint
from ..checkpoint.reader import Checkpoint
from ..engines.pool import Engines
from ..errors import RefusedError
from ..lockstep.references.adapter_loading import check_folder, with_adapters
from ..lockstep.references.float_model import float_reference
from ..lockstep.references.reference import Reference
from ..lockstep.workloads import DEFAULT_WORKLOADS, WORKLOADS
from ..utils.progress import progress_on_stderr
from .blocks import block_count, parse_blocks, with_blocks
from .diagnosis import failures_folder
from .flags import Flags, check_positions, resolve_flags, served_dtype
from .preflight import accepted
from .report import Report
from .run import default_reference, run_checkpoint
from .saved_report import ReportWriter
from .setup import Setup, lora_arguments
from .user_text import read_user_text, with_text


def _live_reference(model: Any, checkpoint: Checkpoint | FloatCheckpoint) -> Reference:
    if isinstance(checkpoint, Checkpoint):
        # Only this case needs Brevitas.
        from ..exporting.live.quant_model import QuantModel
        from ..exporting.live.reference import live_reference

        return live_reference(QuantModel(model), checkpoint)
    if isinstance(checkpoint, MethodCheckpoint):
        raise RefusedError(
            f"The reference for {checkpoint.method} is its own library. Pass no reference."
        )
    if not isinstance(model, PreTrainedModel) or any(
        type(module).__module__.startswith("brevitas.") for module in model.modules()
    ):
        raise RefusedError(
            f"{checkpoint.folder} is a float checkpoint, but the reference is no float model of "
            "transformers. Write a quantized one with `brevitas_vllm.export`, or pass no reference."
        )
    return float_reference(model)


def _chosen(workloads: Iterable[str] | str | None) -> list[str]:
    names = [workloads] if isinstance(workloads, str) else workloads
    names = list(DEFAULT_WORKLOADS if names is None else names)
    if not names or set(names) - {*WORKLOADS, "all"}:
        wrong = next((name for name in names if name not in (*WORKLOADS, "all")), "")
        raise RefusedError(
            f"There is no workload {wrong!r}. Choose from {', '.join(WORKLOADS)}, all."
        )
    return list(WORKLOADS) if "all" in names else names


def _reference(
    model: Any,
    checkpoint: Checkpoint | FloatCheckpoint,
    whole: Checkpoint | FloatCheckpoint,
    engines: Engines,
    flags: Flags,
    accept: Collection[str],
) -> Reference:
    asked = flags.dtype
    if model is None:
        dtype = served_dtype(checkpoint, engines.platform, asked)
        return default_reference(checkpoint, dtype, whole, accept, flags.kv_cache_dtype)
    reference = replace(_live_reference(model, checkpoint), accepted=accept)
    if asked not in (None, model.dtype):
        raise RefusedError(
            f"The reference is in {dtype_name(model.dtype)}, so it cannot judge an engine in "
            f"{dtype_name(asked or model.dtype)}. Pass no reference, or no dtype."
        )
    if model.dtype not in engines.platform.dtypes:
        raise RefusedError(
            f"The reference is in {dtype_name(model.dtype)}, which {engines.platform.name} lacks "
            "here. Pass no reference, and a dtype that it has."
        )
    return reference


def _check_fit_for_blocks(reference: Any, adapters: Sequence[Path], flags: Flags) -> None:
    whole = {
        "a live reference": reference is not None,
        "an adapter": adapters,
        "hf_config_path": flags.hf_config_path,
    }
    if what := next((name for name, is_given in whole.items() if is_given), None):
        raise RefusedError(f"Blocks cannot be chosen with {what}, which is for the whole model.")


def verify(
    path: str | os.PathLike[str],
    reference: Any = None,
    tp: int | None = None,
    *,
    workloads: Iterable[str] | None = None,
    engine_args: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    lora: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    accept: Iterable[str] | str = (),
    blocks: Iterable[int | str] | int | str | None = None,
    text: str | os.PathLike[str] | None = None,
    text_field: str | None = None,
    positions: int | None = None,
) -> Report:
    """Serve a checkpoint on vLLM, run workloads on it, and compare it op by op.

    `path` is a folder or a name on Hugging Face, with a Brevitas checkpoint, a float one, or one
    of another method such as compressed-tensors.
    `reference` is the live model. Without it, one is rebuilt from the checkpoint, which needs no
    Brevitas. `config` is a YAML file for `vllm serve`, which `engine_args` for `vllm.LLM` override,
    as do `tp` and `dtype`. `report` is a folder for the report's files and those of any failures.
    `lora` is one or more folders of peft's, with adapters that the requests are spread over.
    With `accept="config"`, a config or tokenizer that was edited after export does not fail.
    `accept` also takes the names of vLLM's departures.
    `blocks` names the only blocks to load and compare, as in `"0,15,30-31"` or `[0, 15]`.
    `text` is a file or a data set with text to run too, and `text_field` its column or key.
    `positions` is the most tokens to put into one request or one step.

    A checkpoint that cannot be served or compared raises `RefusedError`.
    """
    writer = ReportWriter(Path(report), str(path), seed) if report else None
    names, accept = with_text(_chosen(workloads), text), accepted(accept)
    check_positions(positions)
    adapters = [check_folder(f) for f in ([lora] if isinstance(lora, str | os.PathLike) else lora)]
    failures = failures_folder(Path(report) if report else None)
    with (
        progress_on_stderr() as progress,
        tempfile.TemporaryDirectory() as scratch,
        Engines(progress=progress) as engines,
    ):
        flags = resolve_flags(engines, tp, dtype, engine_args or {}, config)
        flags.check_model(path)
        adapters = list(dict.fromkeys([*adapters, *map(check_folder, flags.file.adapters)]))
        progress("Checking the files")
        checkpoint = open_checkpoint(path, flags.revision, flags.download_dir, flags.hf_config_path)
        flags.check_tp(checkpoint)
        flags.check_quantization(checkpoint)
        if adapters and isinstance(checkpoint, MethodCheckpoint):
            raise RefusedError(
                f"Adapters cannot be compared on {checkpoint.method}. Leave them out."
            )
        served, chosen_blocks = checkpoint, list[int]()
        if blocks is not None:
            _check_fit_for_blocks(reference, adapters, flags)
            chosen_blocks = parse_blocks(blocks, block_count(checkpoint))
            progress("Copying the blocks")
            served = with_blocks(checkpoint, chosen_blocks, Path(scratch))
        progress("Building the reference")
        oracle = with_adapters(
            _reference(reference, served, checkpoint, engines, flags, accept), adapters
        )
        flags.check_kv_cache(oracle)
        arguments = flags.engine_args(engines.platform.device)
        setup = Setup(served.folder, flags.tp, seed, names, arguments, failures=failures)
        setup = replace(
            setup,
            config=flags.config,
            config_names=flags.file.names,
            blocks=chosen_blocks,
            positions=positions,
            text=read_user_text(text, text_field, checkpoint.folder, oracle.model.config),
        )
        outcome = run_checkpoint(engines, oracle, setup, checkpoint, accept)
        platform = str(engines.platform)
    notes = list(flags.notes(used=("model", "lora_modules")))
    if chosen_blocks:
        notes.append(
            f"Only {len(chosen_blocks)} of the {block_count(checkpoint)} blocks were compared: "
            f"{', '.join(map(str, chosen_blocks))}. They ran one after the other, and so on other "
            "activations than in the whole model."
        )
    if isinstance(checkpoint, FloatCheckpoint) and oracle.model.dtype == torch.float32:
        notes.append("`vllm serve` runs this engine only with --dtype float32.")
    if chosen := lora_arguments(setup, oracle):
        options = (
            f"--{k.replace('_', '-')}" + f" {v}" * (v is not True) for k, v in chosen.items()
        )
        notes.append(f"The adapters were served with {' '.join(options)}.")
    result = outcome.report(notes)
    if writer:
        writer.write(outcome, platform, flags, result)
    return result
