"""Chooses the KV cache of a quantized attention layer, and with an FP8 one its back end."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from ...checkpoint.kv_cache import FP8_NAMES
from ...checkpoint.schema import METHOD
from ...utils.patching import set_attributes
from ...vllm_compat import Feature, obstacle
from ...vllm_compat.attention_hooks import Build
from ..ranks import of_each_rank
from .fp8_cache import FP8_CACHE, cache_fault
from .quantizers import AttentionQuantizers

_logger = init_logger("vllm.brevitas")
# With an FP8 cache, vLLM rounds the queries to FP8 for this back end, which also takes them whole.
_TAKES_ANY_QUERIES = "TRITON_ATTN"
_PROBED = "brevitas.probe.0"
# By a layer's arguments and scheme: this rank's back end for its FP8 cache, or why there is none.
_fp8_backends: dict[object, Any] = {}


def _with_cache(arguments: Mapping[str, Any], cache_dtype: str) -> dict[str, Any]:
    """The engine's own config stays as it is, since other layers and a draft model read it."""
    config = copy.copy(arguments.get("cache_config") or get_current_vllm_config().cache_config)
    set_attributes(config, cache_dtype=cache_dtype)
    return {**arguments, "cache_config": config}


def _probe(build: Build, arguments: Mapping[str, Any], quantizers: AttentionQuantizers) -> Any:
    """The back end that these arguments give, if its FP8 cache is exact. Otherwise the reason."""
    layer: Any = Attention.__new__(Attention)
    config, fault = get_current_vllm_config(), None
    probed: dict[str, Any] = _with_cache(arguments, FP8_CACHE) | {"prefix": _PROBED}
    # The result holds for every layer of this shape, also if the user has exempted some of them.
    set_attributes(probed["cache_config"], kv_cache_dtype_skip_layers=[])
    try:
        with quantizers.placement.device:
            build(layer, probed)
        name = layer.attn_backend.get_name()
        if layer.query_quant is not None and name != _TAKES_ANY_QUERIES:
            return f"{name} would round the queries to FP8"
        # vLLM changes torch's defaults while it builds a model, but a back end runs without that.
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            fault = cache_fault(layer, quantizers, config)
    except Exception as error:  # A device or a back end without FP8 must not stop the engine.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        return f"vLLM raises {type(error).__name__}: {cause}"
    finally:
        config.compilation_config.static_forward_context.pop(_PROBED, None)
    return f"on {name}, {fault}" if fault else layer.attn_backend


def _probe_on_all_ranks(
    build: Build, arguments: Mapping[str, Any], quantizers: AttentionQuantizers
) -> Any:
    """A fault on one rank holds for all that share the layer, since they need one kind of cache.

    Each of them builds the same attention layers in the same order, and a reload builds none.
    """
    case = repr({k: v for k, v in arguments.items() if k != "prefix"}), str(quantizers.layer)
    if case not in _fp8_backends:
        _fp8_backends[case] = _probe(build, arguments, quantizers)
    found = _fp8_backends[case]
    faults = of_each_rank(found if isinstance(found, str) else None, get_tp_group())
    return next(filter(None, faults), found)


def _fp8_backend(
    build: Build, arguments: Mapping[str, Any], quantizers: AttentionQuantizers
) -> Any:
    """vLLM's own choice comes first. Unless the user has made one, Triton's is tried next."""
    found = _probe_on_all_ranks(build, arguments, quantizers)
    is_free = get_current_vllm_config().attention_config.backend is None
    if isinstance(found, str) and is_free and current_platform.is_cuda_alike():
        triton = AttentionBackendEnum[_TAKES_ANY_QUERIES].get_class()
        other = _probe_on_all_ranks(build, {**arguments, "attn_backend": triton}, quantizers)
        return f"{found}; {other}" if isinstance(other, str) else other
    return found


def choose_cache(
    build: Build, arguments: Mapping[str, Any], quantizers: AttentionQuantizers
) -> tuple[Mapping[str, Any], str | None]:
    """The arguments to build the layer with, and if its cache cannot hold codes, why not."""
    asked = get_current_vllm_config().cache_config.cache_dtype
    if not quantizers.layer.fits_fp8_cache:
        return arguments, "vLLM has no cache for its codes"
    if asked not in ("auto", *FP8_NAMES):
        return arguments, f"--kv-cache-dtype is {asked}"
    if quantizers.softmax_name:
        return _with_cache(arguments, FP8_CACHE), None
    if arguments.get("attn_backend"):
        return arguments, "the model has chosen its back end"
    if problem := obstacle(Feature.FP8_CACHE):
        return arguments, problem
    if isinstance(found := _fp8_backend(build, arguments, quantizers), str):
        return arguments, found
    return _with_cache(arguments, FP8_CACHE) | {"attn_backend": found}, None


def log_cache(layer: Any, why_not: str | None) -> None:
    scheme, name = str(layer.brevitas.layer), layer.kv_cache_dtype
    if layer.brevitas.cached_as_codes:
        _logger.info_once("Attention (%s): the KV cache holds Brevitas' FP8 codes.", scheme)
    elif layer.kv_cache_torch_dtype == layer.dtype:
        why, bits = why_not or "--kv-cache-dtype-skip-layers names it", 8 * layer.dtype.itemsize
        _logger.info_once("Attention (%s): the KV cache stays %d bits wide: %s.", scheme, bits, why)
    else:
        message = "Attention (%s): its KV cache in %s is not what Brevitas evaluated: %s."
        _logger.warning_once(message, scheme, name, why_not)


def add_to_compile_key(layer: Any) -> None:
    """The graph around a layer depends on its back end and its cache, which a probe has chosen.

    Nothing that ranks choose apart may go into this key. One rank would then find its graph in the
    cache, while another compiled and waited for it in the collectives of that step.
    """
    additional_config: Any = get_current_vllm_config().additional_config
    chosen = layer.attn_backend.get_name(), layer.kv_cache_dtype, layer.brevitas.cached_as_codes
    so_far = additional_config.get(METHOD), layer.layer_name, chosen
    additional_config[METHOD] = hashlib.sha256(repr(so_far).encode()).hexdigest()
