"""The tables of kernels, and the choice among them."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RefusedError
from ..numerics.attention import QuantizeSoftmax
from ..numerics.invariance import wants_invariance
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec, Rotation
from ..numerics.tensors import PackedWeight
from .attention import (
    AttentionKernel,
    AttentionShape,
    PortableAttention,
    attention_fault,
    sample_batch,
)
from .base import GroupedKernel, Grouping, Kernel, KernelFamily, RotationKernel
from .budget import fault_within_budget
from .cpu.matmul import CpuDecode, CpuW8A8
from .cpu.quantizer import CpuQuantizer
from .gpu.attention import TritonAttention
from .gpu.decode import TritonDecode
from .gpu.hadamard import TritonHadamard
from .gpu.quantizer import TritonQuantizer
from .gpu.scaled import TritonScaled
from .gpu.storage_sizes import fault_with_either
from .portable import Portable, PortableRotation
from .probe import TOKENS_FOR_VLLM, matmul_fault, quantizer_fault, rotation_fault
from .quantizers import PortableQuantizer, QuantizerKernel
from .synthetic import traits
from .timing import BySizeClass, describe, fastest, key_of, times_of

VARIABLE = "BREVITAS_VLLM_KERNELS"
ENTRY_POINTS = "brevitas_vllm.kernels"

# Each table lists the fastest kernel first, and ends with one that supports every layer.
_BUILT_IN: tuple[type[Kernel], ...] = CpuW8A8, CpuDecode, TritonScaled, TritonDecode, Portable
QUANTIZERS: tuple[type[QuantizerKernel], ...] = CpuQuantizer, TritonQuantizer, PortableQuantizer
ROTATIONS: tuple[type[RotationKernel], ...] = TritonHadamard, PortableRotation
ATTENTIONS: tuple[type[AttentionKernel], ...] = TritonAttention, PortableAttention

Candidate = TypeVar(
    "Candidate", bound=type[Kernel | QuantizerKernel | RotationKernel | AttentionKernel]
)
# vLLM prints only loggers under its own name.
_logger = logging.getLogger("vllm.brevitas")
_faults: dict[Hashable, str | None] = {}
_fastest: dict[Hashable, tuple[type[Kernel], ...]] = {}


@cache
def kernels() -> tuple[type[Kernel], ...]:
    """All matmul kernels: those that other packages have registered, then vLLM's, then ours."""
    entries = sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name)
    registered = (entry.load() for entry in entries)
    return *sorted(registered, key=lambda kind: issubclass(kind, KernelFamily)), *_BUILT_IN


def forced_names() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    every: list[Any] = [*kernels(), *QUANTIZERS, *ROTATIONS, *ATTENTIONS]
    known = dict.fromkeys(kind.name for kind in every)
    if unknown := [name for name in names if name not in known]:
        raise RefusedError(f"{VARIABLE} names {unknown[0]!r}; the kernels are {', '.join(known)}.")
    return names


def _fault(
    name: str, case: Hashable, what: str, probe: Callable[[], str | None], level: int
) -> str | None:
    """What the probe finds. It runs once for each case."""
    if (name, case) not in _faults:
        try:
            fault = probe()
        except Exception as error:  # a kernel that does not compile here must not stop the engine
            fault = f"it raises {type(error).__name__}: {error}"
        _faults[name, case] = fault
        if fault:
            _logger.log(level, "Not using the kernel %s for %s: %s.", name, what, fault)
    return _faults[name, case]


def _refuse_if_forced(name: str, what: str, fault: str | None) -> None:
    if name in forced_names():
        raise RefusedError(f"{name} is wrong here for {what}: {fault}. Take it out of {VARIABLE}.")


def is_sound(name: str, case: Hashable, what: str, probe: Callable[[], str | None]) -> bool:
    """Whether the kernel passes its probe. Raises if the user forced a kernel that fails."""
    if fault := _fault(name, case, what, partial(fault_with_either, probe), logging.WARNING):
        _refuse_if_forced(name, what, fault)
    return not fault


def _in_order(table: Sequence[Candidate]) -> Iterable[Candidate]:
    forced = [kind for name in forced_names() for kind in table if kind.name == name]
    return dict.fromkeys([*forced, *(k for k in table if not getattr(k, "opt_in", False))])


@dataclass(frozen=True)
class _Matmul:
    """A matmul that needs a kernel."""

    weight: PackedWeight
    input_spec: ActivationSpec | None
    grouping: Grouping | None
    times_folder: Path | None

    def __str__(self) -> str:
        shape = f"{len(self.weight.packed)} x {self.weight.shard.size}"
        return f"weights {self.weight.spec}, inputs {self.input_spec or 'float'}, {shape}"

    @cached_property
    def case(self) -> Hashable:
        """Matmuls that are equal in this get the same kernels."""
        weight = self.weight
        form = weight.spec, weight.shard, len(weight.packed), weight.scale.dtype
        use = self.input_spec, self.grouping, wants_invariance()
        return form, weight.packed.device, traits(weight), use

    def _variant_fault(self, variant: type[Kernel]) -> str | None:
        arguments = self.weight, self.input_spec, self.grouping
        probe = partial(matmul_fault, variant, *arguments, TOKENS_FOR_VLLM)
        if variant.name in forced_names():
            return probe()
        key = key_of([variant], *arguments)
        return fault_within_budget(variant.__name__, key, self.times_folder, probe)

    def passing(self, kind: type[Kernel]) -> list[type[Kernel]]:
        """The kernel, or those of a family, that can serve this and that pass the probe."""
        arguments, what = (self.weight, self.input_spec, self.grouping), str(self)
        if not issubclass(kind, KernelFamily):
            fits = not self.grouping or issubclass(kind, GroupedKernel)
            probe = partial(matmul_fault, kind, *arguments)
            serves = fits and kind.supports(self.weight, self.input_spec)
            return [kind] if serves and is_sound(kind.name, self.case, what, probe) else []
        # Some of vLLM's kernels are known to be inexact for some schemes, so that is no warning.
        faults = {
            variant: _fault(
                f"{kind.name} ({variant.__name__})",
                self.case,
                what,
                partial(self._variant_fault, variant),
                logging.INFO,
            )
            for variant in kind.variants(*arguments)
        }
        if faults and all(faults.values()):
            _refuse_if_forced(kind.name, what, next(iter(faults.values())))
        return [variant for variant, fault in faults.items() if not fault]

    def candidates(self) -> list[type[Kernel]]:
        """The first kernel that passes, and unless it is forced, any of vLLM's before it."""
        found: list[type[Kernel]] = []
        for kind in _in_order(kernels()):
            is_forced, is_family = kind.name in forced_names(), issubclass(kind, KernelFamily)
            if kind is Portable:
                break
            # vLLM's kernels compete by timing, whose winner can differ from start to start.
            if is_family and wants_invariance() and not is_forced:
                continue
            passing = self.passing(kind)
            found += passing
            if passing and (is_forced or not is_family):
                break
            # The user wants this kernel, so the experts run on it one at a time.
            if is_forced and not is_family and kind.supports(self.weight, self.input_spec):
                break
        return found

    def kernel(self) -> Kernel | BySizeClass | None:
        kinds = tuple(self.candidates())[: 1 if wants_invariance() else None]
        if len(kinds) > 1:
            if (key := (kinds, self.case)) not in _fastest:
                arguments = self.weight, self.input_spec, self.grouping
                times = times_of(kinds, *arguments, self.times_folder)
                _fastest[key] = fastest(times)
                _logger.info("For %s: %s", self, describe(times, _fastest[key]))
            kinds = _fastest[key]
        if len(set(kinds)) > 1:
            return BySizeClass(kinds, self.weight, self.input_spec)
        return kinds[0](self.weight, self.input_spec) if kinds else None


def choose_kernel(
    weight: PackedWeight, input_spec: ActivationSpec | None, times_folder: Path | None = None
) -> Kernel | BySizeClass:
    return _Matmul(weight, input_spec, None, times_folder).kernel() or Portable(weight, input_spec)


def choose_grouped_kernel(
    weight: PackedWeight,
    input_spec: ActivationSpec | None,
    grouping: Grouping,
    times_folder: Path | None = None,
) -> Kernel | BySizeClass | None:
    """A kernel that runs all experts in one call, or None if they should run one at a time."""
    return _Matmul(weight, input_spec, grouping, times_folder).kernel()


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
            and is_sound(kind.name, case, str(spec), partial(quantizer_fault, kind, *case))
        )
    )


def choose_rotation(spec: Rotation, matrix: Tensor, columns: int) -> RotationKernel:
    case = spec, columns, matrix.dtype, matrix.device
    best = next(
        kind
        for kind in _in_order(ROTATIONS)
        if kind is PortableRotation
        or (
            kind.supports(spec, matrix)
            and is_sound(
                kind.name, case, str(spec), partial(rotation_fault, kind, spec, matrix, columns)
            )
        )
    )
    return best(spec, matrix)


def choose_attention(shape: AttentionShape, softmax: QuantizeSoftmax) -> AttentionKernel:
    def fault(kind: type[AttentionKernel]) -> str | None:
        return attention_fault(kind(shape, softmax), *sample_batch(shape))

    best = next(
        kind
        for kind in _in_order(ATTENTIONS)
        if kind is PortableAttention
        or (
            kind.supports(shape)
            and is_sound(kind.name, shape, "a quantized softmax", partial(fault, kind))
        )
    )
    return best(shape, softmax)
