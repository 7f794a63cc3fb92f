"""How an engine is to be started, and the job that this makes for a reference and workloads."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from ..checkpoint.dtypes import dtype_name
from ..engines.job import ConfigFile, FloatLayer, Job, Planner
from ..lockstep.reference import Reference
from ..lockstep.requests import Request, reserved_tokens, text_tokens
from ..lockstep.workloads import SHORT, SPECULATIVE, WORKLOADS
from ..lockstep.workloads.base import Prompts

_NGRAM_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


@dataclass(frozen=True)
class Setup:
    folder: Path
    tp: int = 1
    seed: int = 0
    workloads: Sequence[str] = (SHORT,)
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    config: ConfigFile | None = None
    config_names: Sequence[str] = ()  # the engine arguments that `config` sets
    # Where the reference's compared layers run. The default is the engine's device.
    device: str | None = None
    # Where each failure's file is saved. Without it, failures are not looked into.
    failures: Path | None = None


def _float_layers(reference: Reference) -> list[FloatLayer]:
    modules = {} if reference.quantized else reference.modules
    return [
        FloatLayer(reference.layers[ref.name], type(reference.model.get_submodule(path)) is Conv1D)
        for path, ref in modules.items()
    ]


def jobs(setup: Setup, reference: Reference, short: Sequence[Request]) -> list[Job]:
    """One engine runs all workloads. Speculation gets its own, unless the user has turned it on."""
    config = reference.model.config
    words = text_tokens(config)

    def planner(name: str) -> Planner:
        # Each workload has its own generator, so it is the same whichever others run.
        prompts = Prompts(words, short, random.Random(f"{setup.seed} {name}"))
        return partial(WORKLOADS[name].plan, prompts)

    def job(names: Sequence[str], **more: Any) -> Job:
        return Job(
            str(setup.folder),
            dtype_name(reference.model.dtype),
            setup.tp,
            {name: planner(name) for name in names},
            {**setup.engine_args, **more},
            setup.environment,
            setup.config,
            has_image=any(request.image for request in short),
            banned_tokens=reserved_tokens(config),
            recorded="quantized" if reference.quantized else "float",
            float_layers=_float_layers(reference),
        )

    names = [name for name in WORKLOADS if name in setup.workloads]
    is_on = "speculative_config" in {*setup.engine_args, *setup.config_names}
    if SPECULATIVE not in names or is_on:
        return [job(names)]
    names.remove(SPECULATIVE)
    speculating = job([SPECULATIVE], speculative_config=_NGRAM_DRAFTS)
    return [job(names), speculating] if names else [speculating]
