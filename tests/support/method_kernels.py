"""Worker extensions that make the reference platform's kernels act as some of a GPU's do.

Those for DeepGEMM and for padding use vLLM's own functions. The others are imitations.
"""

import torch
from torch.nn.functional import linear
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

from brevitas_vllm.recorder import Recorder
from brevitas_vllm.reference_platform.methods import formats
from brevitas_vllm.reference_platform.methods.linear import ReferenceFp8
from tests.support.faults import Planted


class DeepGemm(Planted):
    def brevitas_plant(self, block):
        layer = block.mlp.down_proj
        requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data)
        layer.quant_method.fp8_linear.quant_fp8.use_ue8m0 = True


class Marlin(Planted):
    def brevitas_plant(self, block):
        def weight_only(self, layer, x, bias=None):
            return linear(x, (layer.weight.T.float() * layer.weight_scale).to(x.dtype), bias)

        ReferenceFp8.apply_weights = weight_only


class MxScaleRoundedDown(Planted):
    def brevitas_plant(self, block):
        def ocp(x):
            groups = x.float().unflatten(-1, (-1, 32))
            scale = groups.abs().amax(-1, keepdim=True).log2().floor().sub(2).exp2()
            return (formats._nearest_fp4(groups / scale) * scale).flatten(-2)

        formats.fake_mxfp4 = ocp


class FusesItsQuantizer(Planted):
    """Where vLLM finds this key, it gives the layer codes and no tensor."""

    def brevitas_plant(self, block):
        layer = block.mlp.down_proj
        layer._input_quant_key, forward = "a key", layer.forward

        def checked(x):
            assert get_input_quant_key(layer) is None
            return forward(x)

        layer.forward = checked


class PadsItsExperts(Recorder):
    def init_worker_extension(self):
        def as_for_marlin(_, *sizes, **options):
            round_up = mxfp4_oracle.mxfp4_round_up_hidden_size_and_intermediate_size
            return round_up(mxfp4_oracle.Mxfp4MoeBackend.MARLIN, *sizes, **options)

        mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size = as_for_marlin
        Recorder.init_worker_extension(self)

    def brevitas_attach(self, recorder):
        experts = self.get_model().model.layers[0].mlp.experts.routed_experts
        assert experts.w2_weight.shape[1] == 256
        Recorder.brevitas_attach(self, recorder)


class RequantizedAndWrong(Planted):
    def brevitas_plant(self, block):
        block.mlp.down_proj.weight_scale.data *= torch.tensor(1.02)


class AttendsInFp8(Planted):
    def brevitas_plant(self, block):
        layer = block.self_attn.attn
        layer.query_quant, layer.impl.supports_quant_query_input = torch.nn.Identity(), True
