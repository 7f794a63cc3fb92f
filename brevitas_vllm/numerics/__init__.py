"""Formats, packing, Brevitas' arithmetic and the error bounds, in plain torch."""
