"""torch's flags for cuBLAS, on which the bounds depend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_REDUCED_PRECISION = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
)


def sum_in_float32() -> None:
    """Stop cuBLAS from finishing a 16-bit matmul in 16 bits, which the bounds do not allow for."""
    for flag in _REDUCED_PRECISION:
        setattr(torch.backends.cuda.matmul, flag, False)


@contextmanager
def summing_in_float32() -> Iterator[None]:
    """Like `sum_in_float32`, but puts the flags back afterwards. Use this in a user's process."""
    matmul = torch.backends.cuda.matmul
    # Setting a flag to a single value would also reset its second part, which is about split-k.
    earlier = {f: (getattr(matmul, f), getattr(matmul, f"{f}_split_k")) for f in _REDUCED_PRECISION}
    sum_in_float32()
    try:
        yield
    finally:
        for flag, value in earlier.items():
            setattr(matmul, flag, value)
