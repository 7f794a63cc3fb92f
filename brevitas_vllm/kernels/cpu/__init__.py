"""Kernels for a CPU, compiled by numba for the machine at hand."""
