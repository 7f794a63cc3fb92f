"""Compares what an engine computed with a reference, one layer at a time."""
