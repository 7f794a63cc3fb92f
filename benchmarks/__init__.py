"""Timings relative to float, and their history. All but the engine benchmarks need only torch."""
