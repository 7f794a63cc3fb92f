"""Steps into vLLM's loaders, to prepare a model for its load and to have that load checked.

vLLM has no hook for either, so each loader's `load_weights` is wrapped. That happens only in a
worker that is building a Brevitas model, and any other model that it loads passes straight through.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.transformers_utils.config import get_config

from ...checkpoint.dtypes import dtype_name
from ...checkpoint.headers import CheckpointHeaders
from ...checkpoint.kv_cache import unevaluated_cache
from ...checkpoint.schema import METHOD, Manifest
from ...checkpoint.tp_sizes import check_tp
from ...utils.patching import replaced_attributes
from ...vllm_compat import Feature, needs
from ...vllm_compat.attention_hooks import add_attention_hook
from ...vllm_compat.contracts.serving import LOAD_WEIGHTS
from ..method import served_layers
from ..served_checkpoint import ServedCheckpoint
from .checked_load import checked_load_weights
from .coverage import (
    check_all_layers_are_served,
    check_mla,
    forget_missing_layers,
    rebuild_bypassed_layers,
    refuse_weight_reads,
)
from .engine_features import keep_collectives_on_one_stream, refuse_unserved_options
from .worker_methods import wrap_worker_methods

_logger = init_logger("vllm.brevitas")


def _quant_config_of(model: nn.Module) -> Any:
    """A draft is loaded while the target's config is the current one, so ask its layers first."""
    configs = (getattr(module, "quant_config", None) for module in model.modules())
    ours = (x for x in configs if isinstance(getattr(x, "checkpoint", None), ServedCheckpoint))
    return next(ours, get_current_vllm_config().quant_config)


def _load_weights(
    load: Any, loader: Any, model: nn.Module, model_config: ModelConfig, *args: Any, **kwargs: Any
) -> None:
    if model_config.quantization != METHOD:
        load(loader, model, model_config, *args, **kwargs)
        return
    config = _quant_config_of(model)
    forget_missing_layers(model)
    rebuild_bypassed_layers(model, config)
    for layer in served_layers(model):
        layer.quant_method.has_dummy_weights = isinstance(loader, DummyModelLoader)
        layer.quant_method.before_loading(layer)
    keep_collectives_on_one_stream(model)
    # All stages of a pipeline must join this check, and in a reload one may have failed by now.
    if not config.checkpoint.is_built:
        check_all_layers_are_served(model, config.checkpoint.manifest)
        check_mla(model, config.checkpoint.manifest)
    config.checkpoint.is_built = vars(model)["is_brevitas"] = True
    checked = checked_load_weights(model, config.checkpoint)
    with replaced_attributes(model, load_weights=checked):
        load(loader, model, model_config, *args, **kwargs)


def _prepare_attention(config: Any, manifest: Manifest) -> None:
    layers = manifest.attention_layers.values()
    dtype = dtype_name(config.model_config.dtype) if config.model_config else manifest.dtype
    if warning := unevaluated_cache(config.cache_config.cache_dtype, dtype, layers):
        _logger.warning_once(warning)
    if layers:
        with needs(Feature.ATTENTION):
            from ..attention.building import build_any

        add_attention_hook(build_any)


def _overrides(model: ModelConfig) -> dict[str, Any]:
    """`hf_overrides` may be a function, which shows its changes only on a config."""
    if not callable(model.hf_overrides):
        return dict(model.hf_overrides)
    where = model.hf_config_path or model.model, model.trust_remote_code, model.revision
    before = get_config(*where).to_dict()
    after = get_config(*where, hf_overrides_fn=model.hf_overrides).to_dict()
    return {key: value for key, value in after.items() if before.get(key) != value}


def prepare_to_load(checkpoint: ServedCheckpoint) -> None:
    """Call this as vLLM begins to build the model."""
    for contract in LOAD_WEIGHTS:
        contract.wrap(_load_weights)
    refuse_weight_reads()
    config = get_current_vllm_config()
    refuse_unserved_options(config, checkpoint)
    _prepare_attention(config, checkpoint.manifest)
    if config.lora_config:
        with needs(Feature.LORA):
            from ..lora.manager import wrap_lora_manager

        wrap_lora_manager()
    parallel, folder = config.parallel_config, Path(checkpoint.model)
    wrap_worker_methods(parallel.worker_cls)
    checkpoint.download_dir = config.load_config.download_dir
    checkpoint.keep_config()
    # A layer can be built alone, and then has no model's config.
    if (model := config.model_config) is None:
        return
    # A draft model is built under its target's config, whose overrides are not its own.
    if model.model == checkpoint.model:
        checkpoint.hf_config_path = model.hf_config_path
        checkpoint.hf_overrides = _overrides(model)
    if model.dtype == torch.float32:
        # Triton would multiply float32 in TF32, which has 10 of its 23 bits.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    # For a TP size that does not fit, vLLM's layers would only assert on two bare numbers.
    if parallel.tensor_parallel_size > 1 and folder.is_dir():
        split_experts = not parallel.enable_expert_parallel
        check_tp(
            CheckpointHeaders(folder), parallel.tensor_parallel_size, split_experts=split_experts
        )
