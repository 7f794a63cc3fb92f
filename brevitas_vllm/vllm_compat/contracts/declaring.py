"""The words in which the tables declare their contracts."""

from dataclasses import dataclass
from typing import Any

from ..contract import Call, Contract, Mention, Override, Replacement, Subclass
from ..features import Feature

CONTRACTS: list[Contract] = []
LAYERS = "vllm.model_executor.layers"
MOE = f"{LAYERS}.fused_moe"
LOADER = "vllm.model_executor.model_loader"
ATTENTION = f"{LAYERS}.attention.attention"


@dataclass(frozen=True)
class Table:
    """The contracts of one feature. The classes in `contract.py` say what each kind promises."""

    feature: Feature
    releases: str = ""  # those that have the feature, unless all do

    def _add(self, kind: type[Contract], *arguments: str, **more: str) -> Contract:
        more.setdefault("releases", self.releases)
        CONTRACTS.append(contract := kind(self.feature, *arguments, **more))
        return contract

    def attribute(self, path: str, **more: str) -> Contract:
        return self._add(Contract, path, **more)

    def attributes(self, owner: str, names: str) -> None:
        for name in names.split():
            self.attribute(f"{owner}{'.' if ':' in owner else ':'}{name}")

    def mention(self, path: str, **more: str) -> Contract:
        return self._add(Mention, path, **more)

    def call(self, path: str, arguments: str, **more: str) -> Contract:
        return self._add(Call, path, arguments, **more)

    def replacement(self, path: str, parameters: str, **more: str) -> Contract:
        return self._add(Replacement, path, parameters, **more)

    def subclass(self, theirs: str, ours: str, methods: str, **private: Any) -> None:
        """`private` has the reason for each private method that ours overrides."""
        ours = f"brevitas_vllm.{ours}"
        self._add(Subclass, theirs, ours)
        for method, why in (dict.fromkeys(methods.split(), "") | private).items():
            self._add(Override, f"{theirs}.{method}", ours, why=why)
