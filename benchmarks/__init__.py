"""Timings of the kernels beside the float layers. Run `pytest benchmarks`."""
