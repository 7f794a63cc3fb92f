"""Kernels for a GPU, in Triton. Triton is imported only when one of them runs."""
