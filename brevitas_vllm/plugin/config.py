"""The `brevitas` quantization method: which of the checkpoint's layers an engine layer serves."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from ..checkpoint.dtypes import DTYPES
from ..checkpoint.files import read_headers
from ..checkpoint.headers import INVENTORY, CheckpointHeaders
from ..checkpoint.limits import check_limits
from ..checkpoint.reader import TensorFiles
from ..checkpoint.schema import BATCH_WARNING, EXTRAS, METHOD, Layer, Manifest, parse_manifest
from ..vllm_utils.versions import require_vllm

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

# vLLM prints only loggers under its own name.
logger = init_logger("vllm.brevitas")
# Some models fuse these without listing them.
_USUAL_FUSIONS = {"gate_up_proj": ["gate_proj", "up_proj"]}


class BrevitasConfig(QuantizationConfig):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.manifest = manifest
        self._checkpoint_names = {name: name for name in manifest.layers}
        self._source: tuple[str, str | None] | None = None
        self._extras: TensorFiles | None = None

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
        return cls(parse_manifest(config))

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._source = model_name, revision
        if hf_config is not None:
            check_limits(hf_config.to_dict())
        if Path(model_name).is_dir():
            # Refuses a damaged folder before any worker starts.
            CheckpointHeaders(Path(model_name))
        if self.manifest.depends_on_batch:
            logger.warning_once(BATCH_WARNING)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        # Nested models each call this, so earlier names stay valid.
        for name, original in list(self._checkpoint_names.items()):
            for renamed in hf_to_vllm_mapper.apply_list([f"{name}.weight"]):
                self._checkpoint_names[renamed.removesuffix(".weight")] = original

    def _file(self, name: str, **options: Any) -> Any:
        assert self._source is not None, "vLLM names the model before it builds a layer"
        model, revision = self._source
        return cached_file(model, name, revision=revision, **options)

    def listing(self, cache: str | None) -> CheckpointHeaders:
        """For a model on a hub, only once vLLM has fetched the weights into `cache`."""
        for name in EXTRAS, INVENTORY:
            self._file(name, cache_dir=cache, _raise_exceptions_for_missing_entries=False)
        return CheckpointHeaders(Path(self._file("config.json", cache_dir=cache)).parent)

    def read_extras(self, layer: Layer) -> dict[str, Tensor]:
        shapes = layer.extra_shapes()
        if not shapes:
            return {}
        if self._extras is None:
            self._extras = TensorFiles(read_headers([Path(self._file(EXTRAS))]))
        return self._extras.read_layer(layer, shapes, DTYPES[self.manifest.dtype])

    def members(self, prefix: str) -> list[str]:
        """The layers of the checkpoint that make up this one; none if it is all float."""
        parent, dot, own = prefix.rpartition(".")
        # A layer's own name comes first, because it may be fused on disk already.
        parts = [own]
        if prefix not in self._checkpoint_names:
            parts = (_USUAL_FUSIONS | self.packed_modules_mapping).get(own, parts)
        return self.listed([parent + dot + part for part in parts])

    def listed(self, names: list[str]) -> list[str]:
        """What the checkpoint calls these layers of the engine; nothing if all are in float."""
        if not any(name in self._checkpoint_names for name in names):
            return []
        return [self._checkpoint_names.get(name, name) for name in names]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # Every vLLM process loads this module; only some need the layers and the kernels.
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import (
            ParallelLMHead,
            VocabParallelEmbedding,
        )

        from .embedding import BrevitasEmbeddingMethod
        from .experts import BrevitasExpertsMethod, expert_names
        from .linear import BrevitasLinearMethod

        if isinstance(layer, RoutedExperts):
            names = self.listed(expert_names(layer, prefix))
            return BrevitasExpertsMethod(self, names, layer.moe_config) if names else None
        names = self.members(prefix)
        if isinstance(layer, LinearBase):
            return BrevitasLinearMethod(self, names) if names else UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return BrevitasLinearMethod(self, names) if names else None
        if isinstance(layer, VocabParallelEmbedding):
            return BrevitasEmbeddingMethod(self, names) if names else None
        return None
