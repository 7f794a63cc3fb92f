"""vLLM's `QuantizationConfig` for Brevitas checkpoints. It gives each layer its method."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from ..checkpoint.dtypes import DTYPES
from ..checkpoint.limits import check_limits
from ..checkpoint.schema import BATCH_WARNING, METHOD, Manifest, parse_manifest
from ..vllm_compat import Feature, needs, require
from ..vllm_compat.versions import require_vllm
from .served_checkpoint import ServedCheckpoint

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

# vLLM prints only the loggers that are under its own name.
_logger = init_logger("vllm.brevitas")


class BrevitasConfig(QuantizationConfig):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.checkpoint = ServedCheckpoint(manifest)
        self._building = False

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(DTYPES.values())

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BrevitasConfig":
        require_vllm()
        # The other contracts wait for a worker, since checking them imports vLLM's layers.
        if inspect.isabstract(cls):
            require(Feature.SERVING)
        return cls(parse_manifest(config))

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.checkpoint.model, self.checkpoint.revision = model_name, revision
        if hf_config is not None:
            check_limits(hf_config.to_dict())
            self.checkpoint.add_prefixes(hf_config.to_dict())
        if Path(model_name).is_dir():
            # This refuses a damaged folder before any worker starts.
            self.checkpoint.check_folder()
        if self.checkpoint.manifest.depends_on_batch:
            _logger.warning_once(BATCH_WARNING)

    def _begin_building(self) -> None:
        """vLLM has no hook for the start of a model, so this runs at the first sign of one."""
        if not self._building:
            with needs(Feature.SERVING):
                from .loading.model_loader import prepare_to_load

            self._building = True
            prepare_to_load(self.checkpoint)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self._begin_building()
        self.checkpoint.add_renamed(hf_to_vllm_mapper)

    def _experts_method(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        if not self.checkpoint.has_quantized_experts:
            return None
        with needs(Feature.EXPERTS):
            from .experts import BrevitasExpertsMethod, expert_names

        names = self.checkpoint.checkpoint_names(expert_names(layer, prefix))
        return BrevitasExpertsMethod(self.checkpoint, names, layer.moe_config) if names else None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        self._begin_building()
        # Every vLLM process imports this module, but only workers need the layers and kernels.
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import (
            ParallelLMHead,
            VocabParallelEmbedding,
        )

        from .embedding import BrevitasEmbeddingMethod
        from .linear import BrevitasLinearMethod

        checkpoint = self.checkpoint
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        names = checkpoint.layers_in(prefix, self.packed_modules_mapping)
        if isinstance(layer, LinearBase):
            return BrevitasLinearMethod(checkpoint, names) if names else UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return BrevitasLinearMethod(checkpoint, names) if names else None
        if isinstance(layer, VocabParallelEmbedding):
            return BrevitasEmbeddingMethod(checkpoint, names) if names else None
        return None
