"""The tables of kernels, and the choice among them."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RefusedError
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec, Rotation
from ..numerics.tensors import PackedWeight
from .base import GroupedKernel, Kernel, RotationKernel
from .cpu.matmul import CpuDecode, CpuW8A8
from .cpu.quantizer import CpuQuantizer
from .gpu.hadamard import TritonHadamard
from .gpu.matmul import TritonDecode, TritonScaled
from .gpu.quantizer import TritonQuantizer
from .portable import Portable, PortableRotation
from .probe import matmul_fault, quantizer_fault, rotation_fault
from .quantizers import PortableQuantizer, QuantizerKernel

VARIABLE = "BREVITAS_VLLM_KERNELS"
ENTRY_POINTS = "brevitas_vllm.kernels"

# Each table lists the fastest kernel first, and ends with one that supports every layer.
_BUILT_IN: tuple[type[Kernel], ...] = CpuW8A8, CpuDecode, TritonScaled, TritonDecode, Portable
QUANTIZERS: tuple[type[QuantizerKernel], ...] = CpuQuantizer, TritonQuantizer, PortableQuantizer
ROTATIONS: tuple[type[RotationKernel], ...] = TritonHadamard, PortableRotation

Candidate = TypeVar("Candidate", bound=type[Kernel | QuantizerKernel | RotationKernel])
# vLLM prints only loggers under its own name.
_logger = logging.getLogger("vllm.brevitas")
_faults: dict[Hashable, str | None] = {}


@cache
def kernels() -> tuple[type[Kernel], ...]:
    """All matmul kernels, starting with those that other packages have registered."""
    registered = sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name)
    return *(entry.load() for entry in registered), *_BUILT_IN


def forced_names() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    every: list[Any] = [*kernels(), *QUANTIZERS, *ROTATIONS]
    known = dict.fromkeys(kind.name for kind in every)
    if unknown := [name for name in names if name not in known]:
        raise RefusedError(f"{VARIABLE} names {unknown[0]!r}; the kernels are {', '.join(known)}.")
    return names


def _is_sound(name: str, case: Hashable, what: str, probe: Callable[[], str | None]) -> bool:
    """Whether the kernel passes its probe, which runs once for each case.

    Raises if the user forced a kernel that fails.
    """
    if (name, case) not in _faults:
        try:
            fault = probe()
        except Exception as error:  # a kernel that does not compile here must not stop the engine
            fault = f"it raises {type(error).__name__}: {error}"
        _faults[name, case] = fault
        if fault:
            _logger.warning("Not using the kernel %s for %s: %s.", name, what, fault)
    if (fault := _faults[name, case]) and name in forced_names():
        raise RefusedError(f"{name} is wrong here for {what}: {fault}. Take it out of {VARIABLE}.")
    return not fault


def _in_order(table: Sequence[Candidate]) -> Iterable[Candidate]:
    forced = [kind for name in forced_names() for kind in table if kind.name == name]
    return dict.fromkeys([*forced, *(k for k in table if not getattr(k, "opt_in", False))])


def _passes(
    kernel: type[Kernel], weight: PackedWeight, input_spec: ActivationSpec | None, experts: int
) -> bool:
    if not kernel.supports(weight, input_spec):
        return False
    form = weight.spec, weight.shard, len(weight.packed), weight.scale.dtype, weight.packed.device
    case = form, weight.has_whole_zero_points, bool((weight.scale < 0).any()), input_spec, experts
    what = f"weights {weight.spec}, inputs {input_spec or 'float'}"
    return _is_sound(
        kernel.name, case, what, partial(matmul_fault, kernel, weight, input_spec, experts)
    )


def choose_kernel(weight: PackedWeight, input_spec: ActivationSpec | None) -> Kernel:
    table = _in_order(kernels())
    best = next(k for k in table if k is Portable or _passes(k, weight, input_spec, 0))
    return best(weight, input_spec)


def choose_grouped_kernel(
    weight: PackedWeight, input_spec: ActivationSpec | None, experts: int
) -> Kernel | None:
    """A kernel that runs all experts in one call, or None if they should run one at a time."""
    for kernel in _in_order(kernels()):
        if issubclass(kernel, GroupedKernel) and _passes(kernel, weight, input_spec, experts):
            return kernel(weight, input_spec)
        if kernel.name in forced_names() and kernel.supports(weight, input_spec):
            break
    return None


def choose_quantizer(
    spec: ActivationSpec, shard: Shard, dtype: torch.dtype, device: torch.device
) -> type[QuantizerKernel]:
    case = spec, shard, dtype, device
    return next(
        kind
        for kind in _in_order(QUANTIZERS)
        if kind is PortableQuantizer
        or (
            kind.supports(spec, dtype, device)
            and _is_sound(kind.name, case, str(spec), partial(quantizer_fault, kind, *case))
        )
    )


def choose_rotation(spec: Rotation, matrix: Tensor) -> RotationKernel:
    case = spec, matrix.dtype, matrix.device
    best = next(
        kind
        for kind in _in_order(ROTATIONS)
        if kind is PortableRotation
        or (
            kind.supports(spec, matrix)
            and _is_sound(kind.name, case, str(spec), partial(rotation_fault, kind, spec, matrix))
        )
    )
    return best(spec, matrix)
