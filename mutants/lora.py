"""Faults that show only with LoRA on."""

from .mutant import Mutant, followed_by

_CASE = "lora-llama-fp32-tp2_lora_adapters"
_AT_THE_ADAPTER = r"model\.layers\.0\.self_attn\.q_proj, rank {}, step \d: adapter"

LORA_MUTANTS: dict[str, Mutant] = {
    "adapter_fed_codes": Mutant(
        "LoRA",
        _CASE,
        "plugin/linear.py",
        *followed_by(
            'output = self._run(layer, "brevitas", self._output_size, x, bias)',
            "ops = layer.brevitas.groups[0].ops",
            "if len(ops) == 1 and type(ops[0]).__name__ == 'QuantizeOp':",
            "    x.copy_(ops[0](x.flatten(0, -2)).dequantize().view_as(x))",
        ),
        at=_AT_THE_ADAPTER.format(0),
    ),
    "adapter_on_one_rank": Mutant(
        "LoRA",
        _CASE,
        "vllm/lora/layers/base_linear.py",
        "output, x, self.lora_a_stacked, self.lora_b_stacked, 1.0,",
        "output, x, self.lora_a_stacked, self.lora_b_stacked, float(self.tp_rank == 0),",
        at=_AT_THE_ADAPTER.format(1),
    ),
    "output_quantizer_skipped_under_lora": Mutant(
        "LoRA",
        _CASE,
        "plugin/linear.py",
        "has_lora = self._vllm_config.lora_config is not None",
        "has_lora = False",
        at=r"model\.layers\.1\..*(o|down)_proj, .*: call",
    ),
    "embedding_takes_the_first_adapter": Mutant(
        "LoRA",
        _CASE,
        "vllm/lora/layers/vocab_parallel_embedding.py",
        "embeddings_indices.view_as(x)",
        "embeddings_indices[:1]",
        at=r".* before model\.layers\.0\.input_layernorm, .*: input",
    ),
}
