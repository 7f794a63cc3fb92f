"""Kernels to choose among, in the tests of the choice, its timing and its budget."""

from torch.nn.functional import linear

from brevitas_vllm import Kernel
from brevitas_vllm.kernels.base import KernelFamily, values_of


class Sound(Kernel):
    name = "sound"

    def __init__(self, weight, input_spec):
        super().__init__(weight, input_spec)
        self.weight = weight.unpack()

    @staticmethod
    def supports(weight, input_spec):
        return True

    def forward(self, x, bias):
        return linear(values_of(x), self.weight.dequantize(), bias)


class Crashing(Sound):
    name = "crashing"

    def forward(self, x, bias):
        raise RuntimeError("no such instruction")


class GoodForFew(Sound):
    name, keeps_layout = "few", True


class GoodForMany(Sound):
    name, keeps_layout = "many", True


class Repacked(Sound):
    name = "repacked"


class Family(KernelFamily):
    name = "family"

    @staticmethod
    def variants(weight, input_spec, grouping):
        return [Crashing, GoodForFew, GoodForMany, Repacked]
