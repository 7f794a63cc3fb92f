"""Checkpoint format 1: its schema, and reading, writing and validating it."""
