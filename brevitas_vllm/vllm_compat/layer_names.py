"""How a custom operator is told its layer. torch.compile traces these, so they are bound here."""

from typing import Any

from .contract import Contract
from .contracts.serving import ENCODE_LAYER_NAME, RESOLVE_LAYER_NAME


def _bound(contract: Contract) -> Any:
    """If it is gone, the refusal waits for a call, so that all of our modules can be imported."""
    return contract.get() if contract.holds() else lambda name: contract.get()(name)


encode_layer_name, resolve_layer_name = _bound(ENCODE_LAYER_NAME), _bound(RESOLVE_LAYER_NAME)
