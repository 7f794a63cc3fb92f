"""An engine's arguments: our defaults, then a config file, then what the user has given."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ..checkpoint.files import read_json, refuse_pattern
from ..errors import RefusedError
from ..lockstep.recordings.images import has_processor
from ..lockstep.workloads.base import (
    CPU_POSITIONS,
    EngineFacts,
    as_list,
    long_length,
    position_limits,
)
from ..numerics.invariance import wants_invariance
from ..reference_platform import DEFAULT_CACHE_BYTES
from ..vllm_compat.contracts.engines import BATCH_DEFAULTS
from .job import ConfigFacts, ConfigFile, Job, Scale

# The checkpoint is given on its own, and the recorder is the worker extension.
_NOT_FROM_A_FILE = "model", "worker_extension_cls"
# If the user gives none of these, we choose the KV cache's size.
_CACHE_SIZES = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}
# The cache holds this many tokens besides the longest request, so that no workload has to wait.
_SPARE_TOKENS = 4096
_VLLMS_MEMORY_SHARE = 0.92  # its default, unless it grows the cache into all free memory
_TOO_MANY_VALUES = "an option has too many values."


def _without_stray_values(cause: str, content: dict[Any, Any]) -> str:
    """argparse repeats an unknown option with its value, and a mistyped `api-key` is one."""
    if not cause.startswith("unrecognized arguments"):
        return cause
    words = cause.replace("_", "-").split()
    unknown = [key for key in map(str, content) if f"--{key.replace('_', '-')}" in words]
    return f"vLLM has no option {unknown[0]}." if unknown else _TOO_MANY_VALUES


def _parse(file: ConfigFile) -> dict[str, Any]:
    """The options that the file sets, as `vllm serve` reads them."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(cause: str) -> NoReturn:
        raise RefusedError(f"Cannot use the config file {file.path}: {cause}") from None

    try:
        content = yaml.safe_load(Path(file.path).read_bytes())
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        marks = error.context_mark, error.problem_mark
        refuse(f"line {next(mark.line for mark in marks if mark) + 1} is not valid YAML.")
    except (OSError, yaml.YAMLError) as error:
        refuse(str(error))
    if not isinstance(content, dict) or not file.path.endswith((".yaml", ".yml")):
        refuse("vLLM takes a .yaml file with lines such as `block-size: 32`.")
    parser: Any = make_arg_parser(FlexibleArgumentParser())
    parser.error = lambda cause: refuse(_without_stray_values(cause, content))
    # vLLM drops an option that is false and that it does not know, which could hide a typo.
    options = {str(key).replace("_", "-"): value for key, value in content.items()}
    defaults = vars(parser.parse_args([]))
    parsed = vars(parser.parse_args(parser.load_config_file(file.path)))
    # argparse takes one stray value for the positional argument, the model.
    if parsed.get("model_tag"):
        refuse(_TOO_MANY_VALUES)
    named = {key.removeprefix("no-").replace("-", "_") for key in options}
    if unknown := [
        k for k, v in options.items() if v is False and k.replace("-", "_") not in parsed
    ]:
        refuse(f"vLLM has no option {unknown[0]}.")
    return {k: v for k, v in parsed.items() if k in named or repr(v) != repr(defaults[k])}


def _engine_arg_names() -> set[str]:
    from vllm import EngineArgs

    return {each.name for each in fields(EngineArgs)}


def _for_the_engine(options: dict[str, Any]) -> dict[str, Any]:
    known = _engine_arg_names() - set(_NOT_FROM_A_FILE)
    return {name: value for name, value in options.items() if name in known}


def config_facts(file: ConfigFile) -> ConfigFacts:
    options = _parse(file)
    arguments = _for_the_engine(options)
    simple = {k: v for k, v in arguments.items() if type(v) in (str, int, bool, dict)}
    adapters = [each.path for each in options.get("lora_modules") or ()]
    ignored = sorted(options.keys() - arguments.keys())
    return ConfigFacts(simple, list(arguments), ignored, options.get("model"), adapters)


def _loads_vision_tower(job: Job) -> bool:
    """For a Brevitas checkpoint, the tower is loaded as in `vllm serve`, to show that it loads."""
    if not job.quantized:
        return job.has_image
    # An exported mllama has a processor but no tower.
    folder = Path(job.folder)
    return has_processor(folder) and "vision_config" in read_json(folder / "config.json")


def _limits(model_config: Any) -> dict[str, int]:
    return dict(position_limits(model_config.hf_text_config, model_config.get_sliding_window()))


def _sizes(arguments: dict[str, Any], scale: Scale | None) -> dict[str, Any]:
    """vLLM would make room for the model's whole context, and take most of the device's memory."""
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    has_cache = bool(_CACHE_SIZES & arguments.keys())
    sizes: dict[str, Any] = {}
    if scale and current_platform.device_type != "cpu":
        # This is the model's whole context, unless that does not fit, where `vllm serve` refuses.
        sizes["max_model_len"] = -1
        if not has_cache:
            sizes["gpu_memory_utilization"] = min(scale.memory_share, _VLLMS_MEMORY_SHARE)
    else:
        model = EngineArgs(**arguments).create_model_config()
        longest = max(long_length(_limits(model)), scale.positions if scale else 0)
        length = sizes["max_model_len"] = min(model.max_model_len, longest)
        if not has_cache:
            heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
            token_bytes = 2 * heads * model.get_head_size() * getattr(model.dtype, "itemsize", 4)
            length = model.max_model_len if "max_model_len" in arguments else length
            needed = (length + _SPARE_TOKENS) * token_bytes
            sizes["kv_cache_memory_bytes"] = max(DEFAULT_CACHE_BYTES, needed)
    # vLLM checks that this share of the memory is free, even if it is given the cache's size.
    if "kv_cache_memory_bytes" in arguments | sizes:
        sizes["gpu_memory_utilization"] = 0.05
    return sizes


def batch_defaults(job: Job) -> AbstractContextManager[None]:
    """`vllm.LLM` has other default limits on a batch than `vllm serve`."""
    from vllm.usage.usage_lib import UsageContext

    def of_the_server(world_size: int) -> list[dict[Any, int]]:
        server = UsageContext.OPENAI_API_SERVER
        return [dict.fromkeys(UsageContext, each[server]) for each in defaults(world_size)]

    defaults = BATCH_DEFAULTS.get()
    return BATCH_DEFAULTS.replaced(staticmethod(of_the_server)) if job.scale else nullcontext()


def user_arguments(job: Job) -> dict[str, Any]:
    """Those that `vllm serve` would have too."""
    refuse_pattern(job.folder)
    known = _engine_arg_names()
    for name in job.engine_args.keys() - known:
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
        raise RefusedError(f"vLLM has no engine argument {name!r}.{hint}")
    from_file = _for_the_engine(_parse(job.config)) if job.config else {}
    own = {"model": job.folder, "dtype": job.dtype, "tensor_parallel_size": job.tp}
    return {**from_file, **own, **job.engine_args}


def engine_arguments(job: Job) -> dict[str, Any]:
    takes_images = _loads_vision_tower(job)
    arguments = {
        # Even one rank gets a worker process, so that no engine leaves state in this process.
        "distributed_executor_backend": "mp",
        "worker_extension_cls": "brevitas_vllm.recorder.Recorder",
        "enforce_eager": True,
        "skip_tokenizer_init": not takes_images,
        "language_model_only": not takes_images,
        # Profiling would run the largest image and video that the model allows.
        "skip_mm_profiling": True,
        **user_arguments(job),
    }
    return _sizes(arguments, job.scale) | arguments


def _eos_tokens(model: Any) -> list[int]:
    configs = model.try_get_generation_config(), model.hf_text_config.to_dict()
    return [token for each in configs for token in as_list(each.get("eos_token_id"))]


def engine_facts(config: Any, scheduler: Any, job: Job) -> EngineFacts:
    model, batches, compilation = (
        config.model_config,
        config.scheduler_config,
        config.compilation_config,
    )
    has_graphs = compilation.cudagraph_mode.name != "NONE"
    given, cache = user_arguments(job), config.cache_config
    is_our_share = not (_CACHE_SIZES & given.keys() or cache.kv_cache_memory_bytes)
    return EngineFacts(
        max_model_len=model.max_model_len,
        block_size=scheduler.block_size,
        max_num_seqs=batches.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_scheduled_tokens,
        enable_chunked_prefill=batches.enable_chunked_prefill,
        enable_prefix_caching=cache.enable_prefix_caching,
        speculative=config.speculative_config is not None,
        max_logprobs=model.max_logprobs if model.max_logprobs >= 0 else model.get_vocab_size(),
        logprobs_mode=model.logprobs_mode,
        compiled=bool(compilation.mode),
        cudagraph_mode=compilation.cudagraph_mode.name,
        limits=_limits(model),
        disable_chunked_mm_input=batches.disable_chunked_mm_input,
        aligns_prefill=getattr(scheduler, "need_mamba_block_aligned_split", False),
        cache_blocks=scheduler.kv_cache_manager.block_pool.num_gpu_blocks,
        largest_graph=compilation.max_cudagraph_capture_size if has_graphs else 0,
        eos_tokens=_eos_tokens(model),
        batch_invariant=wants_invariance(),
        positions=job.scale.positions if job.scale else CPU_POSITIONS,
        served_model_len=None if "max_model_len" in given else model.get_and_verify_max_len(None),
        memory_share=cache.gpu_memory_utilization if is_our_share else None,
    )
