"""What the plugin serves, but compressed-tensors cannot express with the same meaning."""

from .refusal import Refusal, When

_CONVERT: tuple[When, ...] = ("convert",)
_PLUGIN = "Serve it with the plugin"
_FLOAT_LAYER = f"{_PLUGIN}, or leave the layer in float"

COMPRESSED_TENSORS = {
    "ct-activations": Refusal(
        "An input or output quantizer",
        "its {side}s are quantized ({spec}). Other engines compute scales and round in their own "
        "way, so the activation codes would differ from Brevitas'",
        f"{_PLUGIN}, or quantize only the weights, as `w4a16`, `w8a16` and `nvfp4a16` do",
        _CONVERT,
    ),
    "ct-attention": Refusal(
        "Quantized attention, or a quantized KV cache",
        "its attention is quantized ({attention}). Other engines quantize a KV cache in their own "
        "way or not at all, so the attention's codes would differ from Brevitas'",
        f"{_PLUGIN}, or leave attention in float",
        _CONVERT,
    ),
    "ct-transform": Refusal(
        "An online rotation, or a SmoothQuant multiplier",
        "its input goes through a {transform}. Other engines would not apply that as Brevitas "
        "does, so the weight would multiply other inputs",
        f"{_PLUGIN}, or use only transforms that are fused into the weights",
        _CONVERT,
    ),
    "ct-low-rank": Refusal(
        "A low-rank branch",
        "compressed-tensors has no low-rank branch, so the output would lack that term",
        f"{_PLUGIN}, or quantize without SVDQuant",
        _CONVERT,
    ),
    "ct-added-bias": Refusal(
        "A bias that the model's config does not have",
        "the model's config gives this layer no bias, so other engines would leave out the one "
        "that Brevitas added",
        f"{_PLUGIN}, or quantize without bias correction",
        _CONVERT,
    ),
    "ct-outside-blocks": Refusal(
        "A quantized head, embedding or vision tower",
        "it is a quantized {kind}. Some of vLLM's models build that in float whatever the config "
        "says, and would not use these weights",
        _FLOAT_LAYER,
        _CONVERT,
    ),
    "ct-conv1d": Refusal(
        "A quantized `Conv1D`, as in GPT-2",
        "it is a Conv1D, which compressed-tensors cannot decompress, so transformers would have no "
        "weight for it",
        _PLUGIN,
        _CONVERT,
    ),
    "ct-model-type": Refusal(
        "bloom, qwen, baichuan, chatglm and internlm2",
        "{cause}",
        _PLUGIN,
        _CONVERT,
    ),
    "ct-experts": Refusal(
        "Experts in a model type whose loaders are not known to read them, such as gpt_oss",
        "vLLM and transformers are not both known to load the experts of {model_type} from this "
        "format. For some types they skip them, and run with other weights",
        _PLUGIN,
        _CONVERT,
    ),
    "ct-wide-integers": Refusal(
        "Integers of more than 8 bits",
        "its weights are {spec}, but compressed-tensors packs at most 8 bits, and would clip them",
        f"{_PLUGIN}, or use 8 bits or fewer",
        _CONVERT,
    ),
    "ct-fractional-zero-point": Refusal(
        "Zero-points that are not codes, as Brevitas makes them by default",
        "its zero-points are fractional, or beyond the range of its codes. compressed-tensors "
        "would round them to codes, which would shift the weights",
        f"{_PLUGIN}, or quantize with `quantize_weight_zero_point`",
        _CONVERT,
    ),
    "ct-zero-point-rows": Refusal(
        "Zero-points that do not fill whole 32-bit words along the outputs",
        "the zero-points of its {out_features} outputs end within a 32-bit word, and vLLM joins "
        "and splits layers by whole words, which would give them to other outputs",
        f"{_PLUGIN}, or use symmetric weights",
        _CONVERT,
    ),
    "ct-group-dimension": Refusal(
        "Weight groups along dimension 0",
        "its groups run along the outputs. vLLM's run along the inputs, so weights would get other "
        "scales",
        f"{_PLUGIN}, or group along the inputs",
        _CONVERT,
    ),
    "ct-group-size": Refusal(
        "A group size or a number of inputs that is no multiple of 32",
        "it has {in_features} inputs in groups of {group_size}. vLLM's kernels take whole groups "
        "of 32, 64 or 128, in which some weights would get another group's scale",
        f"{_PLUGIN}, or quantize per channel",
        _CONVERT,
    ),
    "ct-expert-inputs": Refusal(
        "Experts whose number of inputs is no multiple of 32",
        "it has {in_features} inputs. Most of vLLM's kernels for experts take only whole groups of "
        "32, 64 or 128, even for a scale per channel",
        _PLUGIN,
        _CONVERT,
    ),
    "ct-minifloat-groups": Refusal(
        "Minifloat weights in groups other than NVFP4's, such as MXFP4 and MXFP8",
        "its weights are {spec}. Of such formats vLLM takes only a few, and for MXFP4 and MXFP8 it "
        "also quantizes the inputs on some GPUs, where Brevitas had them in float",
        f"{_PLUGIN}, or use integers, `nvfp4a16`, or OCP e4m3 per channel",
        _CONVERT,
    ),
    "ct-nvfp4-inputs": Refusal(
        "NVFP4 with a number of inputs that is no multiple of 16",
        "it has {in_features} inputs. vLLM takes NVFP4 only in whole groups of 16, so the last "
        "weights would have no scale",
        _FLOAT_LAYER,
        _CONVERT,
    ),
    "ct-unquantized-scales": Refusal(
        "e2m1 in groups of 16 whose scales are not e4m3 times a power of two",
        "its scales have more than the 4 significant bits of e4m3. NVFP4 would round them, which "
        "would change the weights",
        f"{_PLUGIN}, or quantize the scales with a power of two as their global scale, as "
        "`nvfp4a16` does",
        _CONVERT,
    ),
    "ct-scale-range": Refusal(
        "NVFP4 scales that lie too far apart, in one layer or in layers that vLLM fuses",
        "it has the scale {smallest:.3g}, and shares a global scale with {largest:.3g} in {owner}. "
        "The smaller would lie below e4m3's normal numbers, where it would lose bits, and Marlin "
        "would make it zero",
        f"{_PLUGIN}, or keep those scales within a factor of 14,336",
        _CONVERT,
    ),
    "ct-minifloat": Refusal(
        "Minifloat weights other than OCP e4m3",
        "its weights are {spec}, up to {spec.element.max_value:g}. Other engines would read the "
        "codes as OCP e4m3, which has other values",
        f"{_PLUGIN}, or use `float_ocp_e4m3`",
        _CONVERT,
    ),
    "ct-fp8-experts": Refusal(
        "Experts with FP8 weights",
        "vLLM serves FP8 experts only with quantized inputs, where Brevitas had them in float",
        f"{_PLUGIN}, or give the experts integer weights",
        _CONVERT,
    ),
    "ct-mixed-fused": Refusal(
        "Different schemes within a layer that vLLM fuses, or among the experts",
        "it would be {own}, and {other} {others}. Loaders would read both by one scheme, as "
        "they do all experts, and the layers that vLLM fuses",
        f"{_PLUGIN}, or give those layers one scheme",
        _CONVERT,
    ),
    "ct-decompression": Refusal(
        "Anything that the library does not read back exactly",
        "compressed-tensors {version} does not read back what Brevitas had: {problem}",
        f"{_PLUGIN}, or try another release of compressed-tensors",
        _CONVERT,
    ),
}
