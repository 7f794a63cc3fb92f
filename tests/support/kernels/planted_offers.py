"""Kernels that a package might offer, right and wrong, for the benchmarks' table of kernels."""

import os

from torch.nn.functional import linear

from brevitas_vllm.kernels.base import Kernel

ENTRY_POINTS = {
    "brevitas_vllm.kernels": ("Sound", "TooLarge", "Crashes"),
    "vllm.general_plugins": ("register_with_vllm",),
}
# With this variable set, `Sound` is wrong too.
BREAK = "PLANTED_FAULT"


class Sound(Kernel):
    name, gain = "acme_sound", 1.1 if os.environ.get(BREAK) else 1

    def __init__(self, weight, input_spec):
        super().__init__(weight, input_spec)
        self.register_buffer("values", weight.decode() * self.gain)

    @staticmethod
    def supports(weight, input_spec):
        return weight.spec.element.bits == 8 and input_spec is None

    def forward(self, x, bias):
        bias = None if bias is None else bias.float()
        return linear(x.float(), self.values.float(), bias).to(x.dtype)


class TooLarge(Sound):
    name, gain, opt_in = "acme_too_large", 1.1, True


class Crashes(Sound):
    name = "acme_crashes"

    def forward(self, x, bias):
        raise RuntimeError("no such instruction")


def register_with_vllm():
    from vllm.model_executor.kernels.linear import register_linear_kernel
    from vllm.platforms import PlatformEnum

    from brevitas_vllm.reference_platform.methods import formats
    from brevitas_vllm.reference_platform.methods.linear import ReferenceFp8

    class AcmeNeedsAGpu(ReferenceFp8):
        @classmethod
        def is_supported(cls, compute_capability=None):
            return False, "needs a GPU"

    class AcmeWeightOnly(ReferenceFp8):
        def apply_weights(self, layer, x, bias=None):
            weight = formats.times_groups(layer.weight.T, layer.weight_scale.view(-1, 1))
            return linear(x.float(), weight).to(x.dtype)

    class AcmeTooLarge(ReferenceFp8):
        def apply_scaled_mm(self, **operands):
            return 1.1 * super().apply_scaled_mm(**operands)

    for kernel in AcmeNeedsAGpu, AcmeWeightOnly, AcmeTooLarge:
        register_linear_kernel(kernel, PlatformEnum.OOT, "fp8")
