"""The models that an engine is compared with, and the one way to run them."""
