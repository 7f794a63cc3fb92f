"""The kernels for integer weights that vLLM's selector knows, vendors' among them."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...kernels.base import Kernel, values_of
from ...numerics.packing import pack
from ...numerics.specs import ActivationSpec, IntFormat
from ...numerics.tensors import PackedWeight, Quantized
from ...utils.patching import replaced_attributes

MARLIN = "MarlinLinearKernel"
# vLLM's variables while a kernel is built. Only in its batch-invariant mode does Humming keep each
# sum in one block. Otherwise it adds partial sums in 16 bits, and fails the probe.
_VARIABLES = {"HummingLinearKernel": {"VLLM_BATCH_INVARIANT": True}}


def fits_marlin(weight: PackedWeight) -> bool:
    """vLLM would pad any other shape, which costs memory, and launches in each call."""
    rows, columns = len(weight.packed), weight.shard.size
    return not (rows % 64 or columns % 64) and not (rows % 128 and columns % 128)


def _config(weight: PackedWeight) -> Any:
    """None if vLLM has no type for these weights."""
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig
    from vllm.scalar_type import ScalarType

    spec, shard, rows = weight.spec, weight.shard, len(weight.packed)
    element = spec.element
    if not (
        isinstance(element, IntFormat)
        and element.bits in (4, 8)
        and spec.group_dim == 1
        # vLLM's codes are unsigned, with a zero-point that is a code, or else half their range.
        and element.signed != spec.zero_point
        and weight.has_whole_zero_points
        and not any(n % (spec.group_size or 8) for n in (shard.size, shard.start))
        and rows % 8 == 0
    ):
        return None
    return MPLinearLayerConfig(
        full_weight_shape=(shard.size, rows),
        partition_weight_shape=(shard.size, rows),
        weight_type=ScalarType.uint(element.bits, element.signed << element.bits - 1),
        act_type=weight.scale.dtype,
        group_size=spec.group_size or -1,
        zero_points=spec.zero_point,
    )


class EmptyLayer(nn.Module):
    """Has what vLLM's kernels read of a linear layer, but for its parameters."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self.input_size_per_partition = self.input_size = weight.shard.size
        self.output_size_per_partition = self.output_size = len(weight.packed)
        self.output_partition_sizes, self.bias = [self.output_size], None
        self.params_dtype, self.has_bias = weight.scale.dtype, False


class MixedPrecision(Kernel):
    """A subclass of this is made for each of vLLM's classes."""

    name = "vllm_mixed"
    implementation: ClassVar[Any]

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        from vllm import envs
        from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter

        super().__init__(weight, input_spec)
        config, bits = _config(weight), weight.spec.element.bits
        common: dict[str, Any] = {"input_dim": 1, "output_dim": 0, "weight_loader": None}

        def words(data: Tensor, dim: int) -> nn.Parameter:
            data = data.contiguous().view(torch.int32).movedim(1, dim).contiguous()
            return PackedvLLMParameter(
                data=data, packed_factor=32 // bits, packed_dim=dim, **common
            )

        # Flipping the top bit adds half the range to a code in two's complement.
        flip = (0x88 if bits == 4 else 0x80) * (weight.spec.element.min_value < 0)
        self.layer = layer = EmptyLayer(weight)
        layer.codes = words(weight.packed ^ flip, 1)
        layer.scale = GroupQuantScaleParameter(data=weight.scale.clone(), **common)
        if weight.zero_point is not None:
            layer.zero_point = words(pack(weight.zero_point.T.int(), bits), 0)
        self.weight_type = config.weight_type
        self._kernel = self.implementation(config, "codes", "scale", "zero_point")
        with replaced_attributes(envs, **_VARIABLES.get(self.implementation.__name__, {})):
            self._kernel.process_weights_after_loading(layer)

    @classmethod
    def supports(cls, weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return cls in selected_kernels(weight)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        if not len(values := values_of(x).contiguous()):
            return values.new_empty(0, self.layer.output_size)
        # Some kernels want the bias in an order of their own, so it is added here.
        output: Tensor = self._kernel.apply_weights(self.layer, values, None)
        return output if bias is None else output + bias


@cache
def _adapter(implementation: type) -> type[MixedPrecision]:
    return type(implementation.__name__, (MixedPrecision,), {"implementation": implementation})


def selected_kernels(weight: PackedWeight) -> list[type[Kernel]]:
    """The selector names only its first choice, so it is asked again with that one disabled.

    That way `--linear-backend` and `VLLM_DISABLED_KERNELS` keep their effect.
    """
    from vllm import envs
    from vllm.model_executor.kernels.linear import choose_mp_linear_kernel

    config, found = _config(weight), list[type]()
    while config is not None:
        disabled = [*envs.VLLM_DISABLED_KERNELS, *(kind.__name__ for kind in found)]
        try:
            with replaced_attributes(envs, VLLM_DISABLED_KERNELS=disabled):
                chosen = choose_mp_linear_kernel(config)
        except ValueError:
            break
        # A vendor may have replaced the selector with one that disables nothing.
        if chosen in found:
            break
        found.append(chosen)
    return [_adapter(kind) for kind in found if kind.__name__ != MARLIN or fits_marlin(weight)]
