"""vLLM's own kernels, where they take Brevitas' exact codes. None has run on a GPU.

This package imports vLLM only inside its functions, since listing the kernels must not need it.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from ...kernels.base import Grouping, Kernel, KernelFamily
from ...numerics.specs import ActivationSpec
from ...numerics.tensors import PackedWeight
from ...vllm_compat import Feature, is_available, warn_of_loss
from .marlin import MarlinExperts, MarlinMx
from .mixed_precision import selected_kernels
from .scaled import Cutlass, FusedMoe, has_int8_cutlass


def times_folder() -> Path | None:
    """Where the kernels' times are kept from one engine to the next. The folder is vLLM's."""
    if find_spec("vllm") is None:
        return None
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT, "brevitas", "kernel_times")


def _if_vllm_allows(find: Callable[[], list[type[Kernel]]]) -> list[type[Kernel]]:
    # In any other process, asking vLLM about kernels would make it settle on a platform early.
    if "vllm.model_executor" not in sys.modules or not is_available(Feature.VLLM_KERNELS):
        return []
    try:
        return find()
    except ImportError as error:
        warn_of_loss(Feature.VLLM_KERNELS, str(error))
        return []


class VllmMixed(KernelFamily):
    """Marlin, Machete, a vendor's kernel and others, on the values of the input."""

    name = "vllm_mixed"

    @staticmethod
    def variants(
        weight: PackedWeight, input_spec: ActivationSpec | None, grouping: Grouping | None
    ) -> list[type[Kernel]]:
        def find() -> list[type[Kernel]]:
            if grouping:
                return MarlinExperts.variants(weight, grouping.experts)
            return [MarlinMx] if MarlinMx.supports(weight, input_spec) else selected_kernels(weight)

        return _if_vllm_allows(find)


class VllmScaled(KernelFamily):
    """CUTLASS, and vLLM's Triton kernel for experts, on int8 or FP8 codes."""

    name = "vllm_scaled"

    @staticmethod
    def variants(
        weight: PackedWeight, input_spec: ActivationSpec | None, grouping: Grouping | None
    ) -> list[type[Kernel]]:
        kind = FusedMoe if grouping else Cutlass
        return _if_vllm_allows(lambda: [kind] if kind.supports(weight, input_spec) else [])


def lacking_kernels() -> dict[str, str]:
    """For each family that serves no int8 linear layer on this platform's device, why not."""
    why = "vLLM has CUTLASS kernels for int8 only on NVIDIA's GPUs from Turing to Hopper"
    return {} if has_int8_cutlass() else {VllmScaled.name: why}
