"""Features of vLLM that assume ordinary weights or layers. Each is refused or turned off."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    DummyModelLoader,
    RunaiModelStreamerLoader,
    get_model_loader,
)
from vllm.platforms import current_platform

from ...checkpoint.schema import METHOD, Manifest
from ...numerics.invariance import wants_invariance
from ...refusals import REFUSALS
from ...vllm_compat import Feature, require
from ...vllm_compat.contracts.serving import SHARED_EXPERTS_STREAM
from ..method import served_layers
from ..served_checkpoint import ServedCheckpoint

# These pass the checkpoint's own tensors to the model, or none. The others fill its parameters.
LOADERS = DefaultModelLoader, RunaiModelStreamerLoader, DummyModelLoader


def check_load_format(load_config: Any) -> None:
    if not isinstance(get_model_loader(load_config), LOADERS):
        raise REFUSALS["load-format"].error("--load-format", load_format=load_config.load_format)


def _check_draft(speculative: Any) -> None:
    draft = speculative.draft_model_config
    if draft is None or draft is speculative.target_model_config or draft.quantization != METHOD:
        return
    if speculative.method != "draft_model":
        raise REFUSALS["draft-layers"].error(draft.model, method=speculative.method)
    if speculative.draft_load_config:
        check_load_format(speculative.draft_load_config)


def _check_expert_dispatch(parallel_config: Any) -> None:
    """vLLM's other ways to bring tokens to their experts are part of its own experts' kernels."""
    backend = parallel_config.all2all_backend
    if parallel_config.data_parallel_size > 1 and backend != "allgather_reducescatter":
        raise REFUSALS["all2all-backend"].error("--all2all-backend", backend=backend)


def _check_classifier(model_config: Any, manifest: Manifest) -> None:
    """A reranker's classifier is some rows of the head, or of the embedding if the two are tied."""
    configs = model_config.hf_config, model_config.hf_text_config
    if not any(getattr(config, "classifier_from_token", None) for config in configs):
        return
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    for name, entry in manifest.layers.items():
        if entry.kind == "head" or (is_tied and entry.kind == "embedding"):
            raise REFUSALS["classifier-from-token"].error(name)


def _check_invariance(manifest: Manifest) -> None:
    for name, entry in manifest.layers.items():
        if manifest.schemes[entry.scheme].depends_on_batch:
            raise REFUSALS["batch-invariance"].error(name)


def refuse_unserved_options(vllm_config: Any, checkpoint: ServedCheckpoint) -> None:
    check_load_format(vllm_config.load_config)
    manifest = checkpoint.manifest
    if checkpoint.has_quantized_experts:
        _check_expert_dispatch(vllm_config.parallel_config)
    if wants_invariance():
        _check_invariance(manifest)
    if manifest.depends_on_batch:
        require(Feature.BATCH_SCALES)
    if vllm_config.model_config and vllm_config.model_config.enable_sleep_mode:
        require(Feature.SLEEP)
    # vLLM offloads parameters only, and would silently leave our weights on the device.
    offload = vllm_config.offload_config
    if offload.uva.cpu_offload_gb:
        raise REFUSALS["engine-offload"].error("--cpu-offload-gb")
    if offload.prefetch.offload_group_size:
        raise REFUSALS["engine-offload"].error("--offload-group-size")
    if vllm_config.weight_transfer_config:
        raise REFUSALS["reload-tensors"].error("--weight-transfer-config")
    has_gpu_lora = vllm_config.lora_config and current_platform.is_cuda_alike()
    if has_gpu_lora and vllm_config.model_config.dtype == torch.float32:
        raise REFUSALS["lora-float32"].error("--enable-lora")
    if vllm_config.model_config and vllm_config.model_config.convert_type == "classify":
        _check_classifier(vllm_config.model_config, manifest)
    if vllm_config.speculative_config:
        require(Feature.DRAFTS)
        _check_draft(vllm_config.speculative_config)


def keep_collectives_on_one_stream(model: nn.Module) -> None:
    """vLLM may run shared experts on a second stream. Collectives on two streams can deadlock."""
    for module in model.modules():
        if isinstance(module, SharedExperts) and any(
            layer.quant_method.runs_a_collective for layer in served_layers(module)
        ):
            SHARED_EXPERTS_STREAM.set(None, module)
