"""Quantized attention: its quantizers, its KV cache and its back end."""
