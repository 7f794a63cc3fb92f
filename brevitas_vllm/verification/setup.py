"""How an engine is to be started, and the job that this makes for a reference and workloads."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from ..checkpoint.dtypes import dtype_name
from ..engines.job import ConfigFile, FloatLayer, Job, Planner, Scale
from ..lockstep.recordings.requests import Request, reserved_tokens, text_tokens
from ..lockstep.recordings.sampling import RowSampling
from ..lockstep.references.reference import Reference
from ..lockstep.workloads import SHORT, SPECULATIVE, WORKLOADS
from ..lockstep.workloads.adapters import plan_with_adapters
from ..lockstep.workloads.base import Prompts, UserText
from ..models.names import expert_of
from ..vllm_compat.contracts.engines import VOCABULARY_LORA

_NGRAM_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
# The values that vLLM allows for `max_lora_rank`, from its default on.
_LORA_RANKS = 16, 32, 64, 128, 256, 320, 512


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
    # Where each failure's file is saved. Without it, none is.
    failures: Path | None = None
    # For each block of `folder`, its number in the user's checkpoint, if it has only some.
    blocks: Sequence[int] = ()
    positions: int | None = None  # as in `Scale`. The default is what the model's size allows.
    text: UserText | None = None


def _float_layers(reference: Reference) -> list[FloatLayer]:
    return [
        FloatLayer(reference.layers[ref.name], type(reference.model.get_submodule(path)) is Conv1D)
        for path, ref in reference.modules.items()
        if not reference.is_quantized(ref.name)
    ]


def lora_arguments(setup: Setup, reference: Reference) -> dict[str, Any]:
    """What the adapters need. If the user turns LoRA on, their own arguments are what is tested."""
    given, adapters = {*setup.engine_args, *setup.config_names}, reference.adapters
    if not adapters or "enable_lora" in given:
        return {}
    rank = max(adapter.rank for adapter in adapters)
    on_experts = (expert_of(path) is not None for each in adapters for path in each.layers)
    on_vocabulary = any(adapter.on_vocabulary for adapter in adapters)
    needed = {
        "enable_lora": True,
        "max_loras": len(adapters),
        "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), _LORA_RANKS[-1]),
        VOCABULARY_LORA.name: on_vocabulary and VOCABULARY_LORA.is_expected(),
        "enable_mixed_moe_lora_format": any(on_experts),
    }
    return {name: value for name, value in needed.items() if value and name not in given}


def jobs(
    setup: Setup,
    reference: Reference,
    short: Sequence[Request],
    sampling: RowSampling | None,
    scale: Scale,
) -> list[Job]:
    """One engine runs all workloads. Speculation gets its own, unless the user has turned it on."""
    config = reference.model.config
    words = text_tokens(config)

    def planner(name: str) -> Planner:
        # Each workload has its own generator, so it is the same whichever others run.
        prompts = Prompts(words, short, random.Random(f"{setup.seed} {name}"), setup.text)
        plan = partial(WORKLOADS[name].plan, prompts)
        adapters = [adapter.request for adapter in reference.adapters]
        return partial(plan_with_adapters, plan, adapters) if adapters else plan

    def job(names: Sequence[str], **more: Any) -> Job:
        return Job(
            str(setup.folder),
            dtype_name(reference.model.dtype),
            setup.tp,
            {name: planner(name) for name in names},
            {**lora_arguments(setup, reference), **setup.engine_args, **more},
            setup.environment,
            setup.config,
            has_image=any(request.image for request in short),
            banned_tokens=reserved_tokens(config),
            quantized=bool(reference.quantized),
            float_layers=_float_layers(reference),
            sampling=sampling,
            scale=scale,
        )

    names = [name for name in WORKLOADS if name in setup.workloads]
    is_on = "speculative_config" in {*setup.engine_args, *setup.config_names}
    if SPECULATIVE not in names or is_on:
        return [job(names)]
    names.remove(SPECULATIVE)
    speculating = job([SPECULATIVE], speculative_config=_NGRAM_DRAFTS)
    return [job(names), speculating] if names else [speculating]
