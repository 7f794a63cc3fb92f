"""Quantizing activations and multiplying by packed weights, and the choice of how."""
