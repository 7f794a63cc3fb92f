"""Puts functions in the place of the compiled operators that a vLLM build lacks."""

from collections.abc import Callable
from typing import Any

import torch

from .contract import Contract


def implement(contract: Contract, function: Callable[..., Any], library: str = "_C") -> None:
    """The contract is about vLLM's wrapper of the operator, which has the same name."""
    if problem := contract.problem():
        raise contract.feature.refusal(problem)
    setattr(getattr(torch.ops, library), contract.name, function)
