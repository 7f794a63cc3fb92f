"""Plain torch kernels for the quantization methods that vLLM has itself.

They take the tensors as vLLM's own loaders and their processing leave them, and compute in float32.
"""
