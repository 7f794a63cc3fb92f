"""Worker extensions that act as a vendor's platform would."""

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)
from vllm.platforms import PlatformEnum

from brevitas_vllm.recorder import Recorder


class ExpectsExampleVendor(Recorder):
    """Or its cases would also pass if vLLM had ignored that plugin."""

    def brevitas_start_recording(self, *args):
        model = self.get_model()
        assert model.logits_processor._get_logits.__module__ == "example_vendor.logits"
        if self.model_config.hf_config.model_type == "qwen2":
            assert type(model).__name__ == "SequenceParallelQwen2"
            tied = self.model_config.hf_config.tie_word_embeddings
            assert (model.lm_head is model.model.embed_tokens) == tied
            counts = []
            model.model.layers[0].register_forward_hook(lambda _, a, __: counts.append(len(a[0])))
            self.token_counts = counts
        Recorder.brevitas_start_recording(self, *args)

    def brevitas_take_recording(self):
        assert any(count % 2 for count in getattr(self, "token_counts", [1])), "nothing was padded"
        return Recorder.brevitas_take_recording(self)


class PlainMixed(MPLinearKernel):
    """Reads the weights as vLLM's own helper says that they are laid out."""

    @classmethod
    def get_min_capability(cls):
        return 0

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        kind, (packed, scale, zero) = self.config.weight_type, self._get_weight_params(layer)
        codes = unpack_quantized_values_into_int32(packed.data, kind, packed.packed_dim)
        if zero is not None:
            zero = unpack_quantized_values_into_int32(zero.data, kind, zero.packed_dim)[..., None]
        groups = codes.unflatten(1, (scale.shape[1], -1)) - (kind.bias if zero is None else zero)
        weight = (groups.to(x.dtype) * scale.data[..., None]).flatten(1)
        return torch.nn.functional.linear(x, weight, bias)


register_linear_kernel(PlainMixed, PlatformEnum.OOT)
