"""vLLM's own kernels, where they take Brevitas' codes. They are opt-in: none has run on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.base import Kernel, values_of
from ..kernels.gpu.matmul import multiplies_bytes
from ..kernels.quantizers import byte_dtype
from ..numerics.packing import pack
from ..numerics.specs import ActivationSpec, IntFormat
from ..numerics.tensors import PackedWeight, Quantized


def _selected(weight: PackedWeight) -> tuple[Any, Any] | None:
    """The class that vLLM's selector picks for these integer weights, and its config."""
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig, choose_mp_linear_kernel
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
    config = MPLinearLayerConfig(
        full_weight_shape=(shard.size, rows),
        partition_weight_shape=(shard.size, rows),
        weight_type=ScalarType.uint(element.bits, element.signed << element.bits - 1),
        act_type=weight.scale.dtype,
        group_size=spec.group_size or -1,
        zero_points=spec.zero_point,
    )
    try:
        return choose_mp_linear_kernel(config), config
    except ValueError:
        return None


class VllmMixed(Kernel):
    """Marlin, Machete or a vendor's kernel for integer weights, on the values of the input."""

    name = "vllm_mixed"
    opt_in = True

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter

        super().__init__(weight, input_spec)
        selected, bits = _selected(weight), weight.spec.element.bits
        assert selected is not None
        common: dict[str, Any] = {"input_dim": 1, "output_dim": 0, "weight_loader": None}

        def words(data: Tensor, dim: int) -> nn.Parameter:
            data = data.contiguous().view(torch.int32).movedim(1, dim).contiguous()
            return PackedvLLMParameter(
                data=data, packed_factor=32 // bits, packed_dim=dim, **common
            )

        # Flipping the top bit adds half the range to a code in two's complement.
        flip = (0x88 if bits == 4 else 0x80) * (weight.spec.element.min_value < 0)
        layer: Any = nn.Module()
        layer.codes = words(weight.packed ^ flip, 1)
        layer.scale = GroupQuantScaleParameter(data=weight.scale.clone(), **common)
        if weight.zero_point is not None:
            layer.zero_point = words(pack(weight.zero_point.T.int(), bits), 0)
        layer.input_size_per_partition = layer.input_size = weight.shard.size
        layer.output_size_per_partition = layer.output_size = len(weight.packed)
        layer.output_partition_sizes, layer.bias = [layer.output_size], None
        layer.params_dtype = weight.scale.dtype
        self.layer, self._kernel = layer, selected[0](selected[1], "codes", "scale", "zero_point")
        self._kernel.process_weights_after_loading(layer)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return _selected(weight) is not None

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        # Some kernels want the bias in an order of their own, so it is added here.
        output: Tensor = self._kernel.apply_weights(self.layer, values_of(x).contiguous(), None)
        return output if bias is None else output + bias


def _has_cutlass_for(weight: PackedWeight) -> bool:
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import cutlass_fp8_supported
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return False
    if weight.spec.element.kind != "int":
        return cutlass_fp8_supported()
    # vLLM has no query for int8. Its kernels are for Turing to Hopper, and raise on any other GPU.
    has = current_platform.has_device_capability
    return has(75) and not has(100)


class VllmScaled(Kernel):
    """CUTLASS on int8 or FP8 codes. vLLM's int8 selector would quantize the input its own way."""

    name = "vllm_scaled"
    opt_in = True
    takes_codes = True
    packed: Tensor
    scale: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        narrow = byte_dtype(weight.spec.element)
        assert narrow is not None
        self.register_buffer("packed", weight.packed.contiguous().view(narrow), persistent=False)
        self.register_buffer("scale", weight.scale.float().contiguous(), persistent=False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        on_gpu = weight.packed.is_cuda and weight.scale.itemsize == 2
        return on_gpu and multiplies_bytes(weight, input_spec) and _has_cutlass_for(weight)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        from vllm._custom_ops import cutlass_scaled_mm

        assert isinstance(x, Quantized)
        codes, scale = x.codes.to(self.packed.dtype).contiguous(), x.scale.float().contiguous()
        dtype = x.codes.dtype if x.codes.itemsize > 1 else x.scale.dtype
        return cutlass_scaled_mm(codes, self.packed.T, scale, self.scale, dtype, bias)
