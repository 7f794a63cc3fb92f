"""The modules that a loaded layer runs in each forward pass."""
