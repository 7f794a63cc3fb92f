"""What cannot be served, in one table that `export`, `convert`, the plugin and the docs read."""

from .facts import LayerFacts
from .table import REFUSALS, check_layer

__all__ = ["REFUSALS", "LayerFacts", "check_layer"]
