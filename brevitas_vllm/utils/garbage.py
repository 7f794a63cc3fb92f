"""Python's garbage collector, in the processes that are our own."""

import gc


def collect_less_often() -> None:
    """vLLM and Brevitas make very many lasting objects, and each full collection walks them all."""
    gc.set_threshold(100_000, 20, 20)
