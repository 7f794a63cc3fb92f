"""Compares what an engine recorded with a reference, one site at a time.

Start at `compare.lockstep`. Nothing here imports vLLM or the plugin.
"""
