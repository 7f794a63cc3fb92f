"""What the files and their loaders call the layers of a checkpoint."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...checkpoint.headers import CheckpointHeaders
from ...checkpoint.rebuild import names_in_model
from ...models.architectures import architecture_of
from ...models.names import rename
from .model_types import TYPES_WITH_EXPERTS


def _as_target(name: str) -> str:
    """One pattern stands for a block's experts. transformers finds their scheme by no other."""
    experts = re.search(r"(\.\d+\..*experts\.)\d+\.", name)
    return rf"re:.*{re.escape(experts[1])}\d+\." if experts else name


@dataclass(frozen=True)
class LayerNames:
    checkpoint: CheckpointHeaders
    model: Any  # as `empty_model` builds it

    def written(self, name: str) -> str:
        """The name of a layer or a tensor in the converted files."""
        rules = TYPES_WITH_EXPERTS.get(self.checkpoint.manifest.model_type or "", ())
        return rename(name, rules) or name

    def path(self, name: str) -> str:
        """The name of a layer's module in transformers."""
        architecture = architecture_of(self.checkpoint.manifest.model_type)
        (path,) = names_in_model(self.model, architecture, name)
        return path

    def targets(self, name: str) -> list[str]:
        """Entries for the config that match a layer in the files, in transformers and in vLLM."""
        layout = architecture_of(self.checkpoint.manifest.model_type).vllm_prefixes
        prefix = rename(name, layout.rules(self.checkpoint.config)) or name
        return [_as_target(each) for each in (self.written(name), self.path(name), prefix)]

    def float_layers(self, quantized: Collection[str]) -> list[str]:
        """All that a loader might build as a linear layer, but must not quantize.

        A router is one in vLLM, though not in transformers. A tied head has no tensor of its own.
        """
        headers, modules = self.checkpoint.headers, dict(self.model.named_modules())
        matrices = (n for n in headers if n.endswith(".weight") and len(headers[n].shape) > 1)
        stored = [*self.checkpoint.layers, *(name.removesuffix(".weight") for name in matrices)]
        names = {path: path for path, module in modules.items() if isinstance(module, nn.Linear)}
        names |= {self.path(name): name for name in stored}
        return [
            name
            for path, name in names.items()
            if name not in quantized and not isinstance(modules.get(path), nn.Embedding)
        ]
