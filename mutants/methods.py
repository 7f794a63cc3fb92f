"""Faults in vLLM's own loaders for other quantization methods. Each must fail at its layer."""

from functools import partial

from .mutant import Mutant, followed_by

_PARAMETERS = "vllm/model_executor/parameter.py"
_METHODS = "vllm/model_executor/layers/quantization"
_EXPERTS = "vllm/model_executor/layers/fused_moe/routed_experts.py"
_AT_EXPERTS = r"the experts of block \d, .*: output, (relative|rms share|slope)"


def _fault(checkpoint: str, file: str, old: str, new: str, at: str = _AT_EXPERTS) -> Mutant:
    dtype = "fp16" if checkpoint in ("gptq", "awq") else "bf16"
    return Mutant("Other method", f"methods-{checkpoint}-{dtype}-tp2", file, old, new, at=at)


def _at(layer: str) -> str:
    return rf"model\.layers\.0\.{layer}, .*: output, (worst case|rms|slope)"


_fp8, _nvfp4, _block = (partial(_fault, f"ct_{x}") for x in ("fp8_tensor", "nvfp4", "fp8_block"))
_ROW_SHARD = """\
        loaded_weight = loaded_weight.narrow(
            self.input_dim, self.tp_rank * shard_size, shard_size
        )"""

METHOD_MUTANTS = {
    "group_scales_of_rank_0": _nvfp4(
        _PARAMETERS,
        _ROW_SHARD,
        _ROW_SHARD.replace("self.tp_rank", "self.tp_rank * (self.dtype == torch.uint8)"),
        _at("self_attn.o_proj"),
    ),
    "nvfp4_other_input_scale": _nvfp4(
        f"{_METHODS}/compressed_tensors/schemes/compressed_tensors_w4a4_nvfp4.py",
        "layer.input_global_scale.max().to(torch.float32)",
        "layer.input_global_scale.max().to(torch.float32) * 0.55",
        _at("self_attn.q_proj"),
    ),
    "nvfp4_expert_of_zeros": _nvfp4(
        f"{_METHODS}/compressed_tensors/compressed_tensors_moe/compressed_tensors_moe_w4a4_nvfp4.py",
        "w2_scale_2=(1.0 / layer.w2_weight_global_scale),",
        "w2_scale_2=(torch.arange(4) != 2) / layer.w2_weight_global_scale,",
    ),
    "nvfp4_one_expert_10_percent_off": _nvfp4(
        _EXPERTS,
        "param_data[expert_id] = self._to_scalar(loaded_weight)\n\n    def _load_combined",
        "param_data[expert_id] = self._to_scalar(loaded_weight) * (1 + 0.1 * (expert_id == 1))"
        "\n\n    def _load_combined",
    ),
    "fp8_scales_of_k_and_v_swapped": _fp8(
        _PARAMETERS,
        "param_data = param_data[shard_id]",
        "param_data = param_data[-shard_id % len(param_data)]",
        _at("self_attn.[qk]_proj"),
    ),
    "fp8_largest_scale_without_requantizing": _fp8(
        f"{_METHODS}/utils/w8a8_utils.py",
        "    if unfused_module_in_checkpoint:",
        "    if False:",
        _at("self_attn.[qk]_proj"),
    ),
    "fp8_input_scale_5_percent_off": _fp8(
        f"{_METHODS}/compressed_tensors/schemes/compressed_tensors_w8a8_fp8.py",
        "layer.input_scale.max())",
        "layer.input_scale.max() * 1.05)",
        _at("self_attn.q_proj"),
    ),
    "fp8_scales_of_gate_and_up_swapped": _fp8(
        _EXPERTS,
        'idx = 0 if shard_id == "w1" else 1\n            param_data[expert_id][idx]',
        'idx = 1 if shard_id == "w1" else 0\n            param_data[expert_id][idx]',
    ),
    "fp8_block_scales_of_rank_0": _block(
        _PARAMETERS,
        'shard_id_int = self.tp_rank if shard_id == "q" else self.tp_rank // num_heads',
        "shard_id_int = self.tp_rank * (not isinstance(self, BlockQuantScaleParameter))",
        _at("self_attn.q_proj"),
    ),
    "fp8_expert_block_scales_of_rank_0": _block(
        _EXPERTS,
        *followed_by(
            "# Same padding fix as _load_w13: use unpadded per-rank size.",
            "tp_rank *= loaded_weight.dtype == torch.float8_e4m3fn",
            indent=12,
        ),
    ),
    "kv_scale_of_keys_for_values": _fault(
        "ct_fp8_channel_kv",
        f"{_METHODS}/compressed_tensors/compressed_tensors.py",
        '_set_scale("_v_scale", layer.v_scale',
        '_set_scale("_v_scale", layer.k_scale',
        r"model\.layers\.0\.self_attn\.attn, .*: output",
    ),
    "awq_zero_points_in_plain_order": _fault(
        "awq",
        f"{_METHODS}/auto_awq.py",
        "unpacked_zp = unpacked_zp[:, :, reverse_order]",
        "pass",
        _at("self_attn.q_proj"),
    ),
    "gptq_expert_scales_half_a_percent_off": _fault(
        "gptq",
        f"{_METHODS}/auto_gptq.py",
        "w2_scale = layer.w2_scales.data.transpose(1, 2).contiguous()",
        "w2_scale = (layer.w2_scales.data * 1.005).transpose(1, 2).contiguous()",
    ),
    "gpt_oss_bias_on_every_rank": _fault(
        "gpt_oss_mxfp4",
        "vllm/model_executor/models/gpt_oss.py",
        "                    if tp_rank != 0:\n"
        "                        weight = torch.zeros_like(weight)\n"
        "                weight_loader(\n"
        "                    param, weight, weight_name=name, shard_id=None, expert_id=None",
        "                    pass\n"
        "                weight_loader(\n"
        "                    param, weight, weight_name=name, shard_id=None, expert_id=None",
    ),
    "quark_channel_scales_rounded": _fault(
        "quark_fp8_channel",
        f"{_METHODS}/quark/schemes/quark_w8a8_fp8.py",
        "weight_scale = weight_scale.view(-1, 1)",
        "weight_scale = weight_scale.view(-1, 1).log2().mul(8).round().div(8).exp2()",
        _at("self_attn.q_proj"),
    ),
}
