"""Matrix multiplication on packed weights, and the choice of a kernel for a layer."""

from ..numerics.specs import ActivationSpec
from ..numerics.tensors import PackedWeight
from .base import Kernel
from .cpu import CpuW4A16, CpuW8A8, CpuW8A16
from .portable import Portable

# Fastest first. The last one takes everything.
KERNELS: tuple[type[Kernel], ...] = (CpuW8A8, CpuW4A16, CpuW8A16, Portable)


def choose_kernel(weight: PackedWeight, input_spec: ActivationSpec | None) -> Kernel:
    best = next(kernel for kernel in KERNELS if kernel.supports(weight, input_spec))
    return best(weight, input_spec)
