"""The refusals of quantized attention."""

from .refusal import Refusal, When

_EXPORT: tuple[When, ...] = ("export",)
_LOAD: tuple[When, ...] = ("load",)
_FLOAT_ATTENTION = "Leave attention in float, and export again"

ATTENTION = {
    "later-tokens": Refusal(
        "An attention quantizer that looks at later tokens: a dynamic scale per tensor, Brevitas' "
        "dynamic scales for values, a quantizer before the softmax, or one after it that moves 0",
        "with this quantizer, a token's result depends on later tokens, which do not exist yet "
        "when it is decoded. So nobody can serve it, and Brevitas' own figure for this model is "
        "not that of any served model",
        "Use static, symmetric scales, as `attn_scale_type: static` with `attn_quant_granularity: "
        "per_tensor` gives, and no `softmax_input_quant`",
        _EXPORT,
    ),
    "dynamic-softmax": Refusal(
        "A dynamic scale on the softmax's output",
        "the plugin's attention has only a static scale for the softmax",
        "Give it a static scale, or quantize only queries, keys and values",
        _EXPORT,
    ),
    "stray-quantizer": Refusal(
        "A quantizer outside linear layers, embeddings and the decoder's attention, such as "
        "`sdpa_output_quant`",
        "only the quantizers of linear layers, embeddings, and the decoder's queries, keys, values "
        "and softmax can be served",
        "Turn that quantizer off. In place of `sdpa_output_quant`, quantize the next layer's input",
        _EXPORT,
    ),
    "attention-not-called": Refusal(
        "Attention quantizers that the model does not call through transformers' attention "
        "interface, as bloom and falcon do not",
        "the model does not call these quantizers through transformers' attention interface",
        "Insert them with `replace_sdpa_with_quantizable_layers`; if the model type lacks that "
        "interface, leave attention in float",
        _EXPORT,
    ),
    "attention-variant": Refusal(
        "Quantized attention with soft-capping, sinks, a position bias, a shared KV cache or MLA",
        "this attention has {what}, which Brevitas' quantized attention does not compute as vLLM "
        "does",
        _FLOAT_ATTENTION,
        _EXPORT,
    ),
    "attention-without-mask": Refusal(
        "Brevitas' `eager` attention without its mask, in a model with a sliding window or chunks",
        "transformers gives Brevitas' eager attention no mask, so Brevitas evaluated this model "
        "without its {key}",
        "Call `brevitas_vllm.prepare` before calibrating, which restores the mask",
        _EXPORT,
    ),
    "unrecorded-attention": Refusal(
        "Attention quantizers in Brevitas' own export",
        "Brevitas' export records neither the rotations of attention nor the mask that it had",
        "Export the live model with `brevitas_vllm.export`",
        ("convert",),
    ),
    "vllm-attention": Refusal(
        "Quantized attention that shares a KV cache, is not causal, or has another head size in "
        "vLLM",
        "its quantizers cannot be applied, since vLLM's attention here has {what}",
        _FLOAT_ATTENTION,
        _LOAD,
    ),
    "softmax-variant": Refusal(
        "A quantized softmax with chunks, images that attend in both directions, context "
        "parallelism or a `--kv-cache-dtype` other than FP8",
        "a quantized softmax runs on the plugin's own attention, which lacks {what}",
        "Leave that option out, or quantize only queries, keys and values",
        _LOAD,
    ),
}
