"""Timings beside the float layer, and their history. All but the engine's need only torch."""
