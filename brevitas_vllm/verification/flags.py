"""Joins the user's flags for `verify`: a config file, then engine arguments, then TP and dtype."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.dtypes import DTYPES, SHORT_NAMES, check_device_has, dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.kv_cache import unevaluated_cache
from ..checkpoint.method_checkpoint import MethodCheckpoint
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import METHOD
from ..checkpoint.tp_sizes import check_tp
from ..engines.arguments import config_facts
from ..engines.job import ConfigFacts, ConfigFile, Platform
from ..engines.pool import Engines
from ..errors import RefusedError
from ..lockstep.references.reference import Reference
from ..utils.secrets import hidden, remember, remember_file

# The suite's names and vLLM's other names for the dtypes.
_DTYPE_ALIASES = {short: name for name, short in SHORT_NAMES.items()}
_DTYPE_ALIASES |= {"float": "float32", "half": "float16"}
# Any of these says whether the model is compiled.
_COMPILATION = {"enforce_eager", "compilation_config", "optimization_level"}
_FEWEST_POSITIONS = 16
_EXECUTOR = "distributed_executor_backend"
_ONE_ENGINE = "this command starts one engine by itself"
_OTHER_VALUES = "the engine would then compute other values than the reference, by design"
# Arguments that `verify` cannot honour unless they have this value, and why.
_FIXED = {
    "data_parallel_size": (1, f"{_ONE_ENGINE}. Verify one replica"),
    "nnodes": (1, f"{_ONE_ENGINE}. Use distributed_executor_backend=ray"),
    "node_rank": (0, f"{_ONE_ENGINE}. Use distributed_executor_backend=ray"),
    "model": (None, "the checkpoint is the first argument"),
    "hf_overrides": (None, f"{_OTHER_VALUES}. Put them into a copy of config.json"),
}
# This only says what an engine would do anyway.
_HARMLESS: tuple[str, object] = "hf_overrides", {}


@dataclass(frozen=True)
class Flags:
    tp: int
    dtype: torch.dtype | None  # It is None for the checkpoint's own.
    given_args: Mapping[str, Any]
    config: ConfigFile | None
    file: ConfigFacts
    # The others are vLLM's engine arguments of these names, from the file or given.
    revision: str | None = None
    download_dir: str | None = None
    hf_config_path: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    max_model_len: int | str | None = None
    enable_expert_parallel: bool = False

    def engine_args(self, device: str) -> dict[str, Any]:
        """On a GPU, vLLM's own default applies, which compiles and captures CUDA graphs."""
        told = _COMPILATION & {*self.given_args, *self.file.names}
        as_vllm = (device == "cuda" or told) and "enforce_eager" not in told
        return {**({"enforce_eager": False} if as_vllm else {}), **self.given_args}

    def check_kv_cache(self, reference: Reference) -> None:
        attention = [each.layer for each in reference.attention.values()]
        dtype = dtype_name(reference.model.dtype)
        if reference.kv_scales is None and unevaluated_cache(self.kv_cache_dtype, dtype, attention):
            raise RefusedError(
                f"Cannot verify with kv_cache_dtype={self.kv_cache_dtype!r}: {_OTHER_VALUES}. "
                "Leave it out."
            )

    def check_quantization(self, checkpoint: Checkpoint | FloatCheckpoint) -> None:
        """For another method, vLLM itself refuses a name that does not fit the checkpoint."""
        given = self.quantization
        if given not in (None, METHOD) and not isinstance(checkpoint, MethodCheckpoint):
            raise RefusedError(f"Cannot use quantization={given!r}: {_OTHER_VALUES}. Leave it out.")

    def check_tp(self, checkpoint: Checkpoint | FloatCheckpoint) -> None:
        check_tp(checkpoint, self.tp, split_experts=not self.enable_expert_parallel)

    def check_model(self, path: str | os.PathLike[str]) -> None:
        """`vllm serve --config` serves the file's model, which a verdict must then be about."""
        named = self.file.model
        if self.config and named and Path(named).resolve() != Path(path).resolve():
            raise RefusedError(
                f"The config file {self.config.path} serves the model {named}, and not {path}. "
                "Verify that model, or change the file."
            )

    def notes(self, used: Collection[str] = ()) -> Iterator[str]:
        if ignored := [name for name in self.file.ignored if name not in used]:
            yield f"These options of the config file were not used: {', '.join(ignored)}."


def auto_dtype(
    checkpoint: Checkpoint | FloatCheckpoint, supported: Sequence[torch.dtype]
) -> torch.dtype:
    """The plugin keeps a Brevitas checkpoint's. vLLM alone serves float32 in the device's first."""
    if isinstance(checkpoint, Checkpoint):
        check_device_has(str(checkpoint.folder), checkpoint.dtype, supported)
        return checkpoint.dtype
    return checkpoint.dtype if checkpoint.dtype in {*supported} - {torch.float32} else supported[0]


def served_dtype(
    checkpoint: Checkpoint | FloatCheckpoint, platform: Platform, asked: torch.dtype | None = None
) -> torch.dtype:
    """What `vllm serve` takes. A device may lack the checkpoint's, as a T4 lacks bfloat16."""
    if asked and asked not in platform.dtypes:
        own = ", ".join(map(dtype_name, platform.dtypes))
        raise RefusedError(f"{platform.name} has no {dtype_name(asked)} here, only {own}.")
    return asked or auto_dtype(checkpoint, platform.dtypes)


def parse_dtype(given: str | torch.dtype) -> torch.dtype | None:
    name = str(given).lower().removeprefix("torch.")
    if name != "auto" and _DTYPE_ALIASES.get(name, name) not in DTYPES:
        raise RefusedError(f"The dtype {given!r} is none of {', '.join(DTYPES)} and auto.")
    return DTYPES.get(_DTYPE_ALIASES.get(name, name))


def check_positions(positions: int | None) -> None:
    if positions is not None and not (type(positions) is int and positions >= _FEWEST_POSITIONS):
        raise RefusedError(
            f"--positions is {positions!r}, but must be {_FEWEST_POSITIONS} or more."
        )


def resolve_flags(
    engines: Engines,
    tp: int | None,
    dtype: str | torch.dtype | None,
    engine_args: Mapping[str, Any],
    config: str | os.PathLike[str] | None,
) -> Flags:
    remember(engine_args)
    file = ConfigFile(str(Path(config).absolute())) if config else None
    if file:
        remember_file(file.path)
    facts = engines.call(partial(config_facts, file)) if file else ConfigFacts({}, (), ())
    given = {name.replace("-", "_"): value for name, value in engine_args.items()}
    merged = {**facts.simple_args, **given}
    for name, (needed, why) in _FIXED.items():
        if merged.get(name, needed) != needed and (name, merged[name]) != _HARMLESS:
            raise RefusedError(hidden(f"Cannot use {name}={merged[name]!r}: {why}."))
    size = merged.get("tensor_parallel_size", 1) if tp is None else tp
    stages = merged.get("pipeline_parallel_size", 1)
    if not (isinstance(size, int) and isinstance(stages, int)):
        raise RefusedError("tensor_parallel_size and pipeline_parallel_size must be whole numbers.")
    given = {k: v for k, v in given.items() if k not in ("tensor_parallel_size", "dtype")}
    # The count of devices needs these before any engine starts.
    given |= {"pipeline_parallel_size": stages} if stages != 1 else {}
    given |= {_EXECUTOR: "ray"} if merged.get(_EXECUTOR) == "ray" else {}
    served = parse_dtype(dtype or merged.get("dtype", "auto"))
    optional = (each for each in fields(Flags) if each.default is not MISSING)
    named = {x.name: merged[x.name] for x in optional if x.name in merged}
    return Flags(size, served, given, file, facts, **named)
