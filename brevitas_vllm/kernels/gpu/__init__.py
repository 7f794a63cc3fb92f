"""Kernels for a GPU, in Triton. It is imported only when one of them runs."""
