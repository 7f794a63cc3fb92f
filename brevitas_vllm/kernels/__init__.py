"""Kernels that quantize activations and multiply by packed weights, and how one is chosen."""
