"""The table of refusals. docs/support.md is generated from it.

Damaged files are not in it: it lists the sound models that cannot be served exactly.
"""

from dataclasses import replace

from ..numerics.specs import Scheme
from .attention import ATTENTION
from .compressed_tensors import COMPRESSED_TENSORS
from .facts import LayerFacts
from .features import FEATURES
from .lora import LORA
from .refusal import Refusal, When

_EXPORT: tuple[When, ...] = ("export",)
_WRITING: tuple[When, ...] = ("export", "convert")
_COMPARING: tuple[When, ...] = ("export", "verify")
_CONVERT: tuple[When, ...] = ("convert",)
_LOAD: tuple[When, ...] = ("load",)
_ALWAYS = *_WRITING, *_LOAD


def _output_depends_on_order(layer: LayerFacts) -> bool:
    """A maximum is the same in any order. Groups are not, and nor is the sign of a tied peak."""
    spec = layer.scheme.output
    return bool(
        spec and spec.dynamic and (spec.group_size or spec.dynamic.statistic == "signed_absmax")
    )


_USE_BREVITAS_QUANTIZERS = "Use one of Brevitas' LLM quantizers, or leave the layer in float"
_FLOAT_LAYER = "Leave the layer in float, and export again"
_FLOAT_EXPERTS = "Leave the experts in float, and export again"
_NO_OUTPUT_QUANTIZER = "Turn that quantizer off, and export again"
_ANOTHER_MODEL = "Use another model"

_QUANTIZERS = {
    "unknown-quantizer": Refusal(
        "Stochastic rounding, or a quantizer with parts of your own",
        "cannot be served exactly, as {detail}",
        _USE_BREVITAS_QUANTIZERS,
        _EXPORT,
    ),
    "wide-minifloat": Refusal(
        "A minifloat whose largest value overflows the dtype, as plain `e5m2` does float16",
        "its {what} overflows the dtype, in Brevitas too",
        "Use fewer exponent bits, or a wider dtype",
        _EXPORT,
    ),
    "not-finite": Refusal(
        "A weight or a scale that Brevitas itself computes as infinite or NaN",
        "its {what} is not finite, in Brevitas too",
        "Quantize it again, or in a wider dtype",
        _EXPORT,
    ),
    "brevitas-fails": Refusal(
        "A layer that Brevitas builds but cannot run",
        "Brevitas' own forward fails on it ({error})",
        "There is nothing to compare with until Brevitas can run the layer",
        _EXPORT,
    ),
    "uncalibrated": Refusal(
        "A static scale that has never been calibrated",
        "its static {side} scale has never been calibrated",
        "Run data through the model under Brevitas' calibration_mode",
        _EXPORT,
    ),
    "never-reached": Refusal(
        "Static scales in an expert that no calibration token chose; for `export`, also in a "
        "vision tower that saw no image",
        "calibration never reached this layer ({count} in all), so its static scale would be made "
        "up",
        "Calibrate on more varied data, or use dynamic scales",
        _WRITING,
    ),
    "dynamic-global-scale": Refusal(
        "Quantized scales of activations whose own scale is dynamic, or is not one number",
        "its {side} scales are quantized with a global scale that {problem}",
        "Give the scales' quantizer one constant or calibrated scale",
        _EXPORT,
    ),
    "dynamic-bias": Refusal(
        "A bias that is quantized with a dynamic scale",
        "its quantized bias changes with the input",
        "Use a static input scale, or a bias quantizer with a scale of its own",
        _EXPORT,
    ),
    "dynamic-logits": Refusal(
        "A dynamic output quantizer on the head",
        "vLLM pads the vocabulary, which would change a dynamic output scale",
        "Give the head a static output quantizer, or none",
        _ALWAYS,
        lambda layer: layer.is_head and layer.scheme.output and layer.scheme.output.dynamic,
    ),
    "output-and-branch": Refusal(
        "An output quantizer together with a low-rank branch",
        "its output is quantized before a low-rank branch is added",
        _NO_OUTPUT_QUANTIZER,
        _WRITING,
    ),
    "outer-branch": Refusal(
        "A low-rank branch around a rotation or a multiplier",
        "its low-rank branch stands outside another wrapper",
        "Apply SVDQuant once, after rotations and equalization",
        _WRITING,
    ),
    "group-dimension": Refusal(
        "Groups of activations that do not run along the features",
        "its {side} groups run along dimension {dimension}, not -1",
        "Quantize along dimension -1",
        _WRITING,
    ),
    "deferred-sum": Refusal(
        "An output quantizer on a layer whose bias or all-reduce vLLM's model applies later",
        "its output quantizer needs the finished sum, but vLLM's model adds the bias or the other "
        "ranks' parts later",
        _NO_OUTPUT_QUANTIZER,
        _LOAD,
        lambda layer: layer.scheme.output and layer.sum_is_deferred,
    ),
    "reordered-outputs": Refusal(
        "A dynamic output quantizer with groups or signed scales, where vLLM reorders the outputs. "
        "Above TP 1, that includes a layer fused on disk, unless each rank has whole groups",
        "vLLM reorders this layer's outputs, which its output quantizer ({layer.scheme.output}) "
        "would notice",
        "Use a static output scale. For a layer that is fused on disk, TP 1 may do",
        _LOAD,
        lambda layer: layer.outputs_reordered and _output_depends_on_order(layer),
    ),
    "repeated-outputs": Refusal(
        "A dynamic output quantizer on a layer that vLLM copies in whole or in part, as it does a "
        "`k_proj` that is also V, or Mamba's one group for each rank",
        "vLLM computes some of this layer's outputs twice, which its output quantizer "
        "({layer.scheme.output}) does not allow for",
        "Use a static output scale",
        _LOAD,
        lambda layer: (
            layer.outputs_repeated and layer.scheme.output and layer.scheme.output.dynamic
        ),
    ),
}

_EXPERTS = {
    "router": Refusal(
        "A quantized router",
        "vLLM computes a router in float",
        "Leave it in float; `brevitas_vllm.prepare` hides it from Brevitas",
        _WRITING,
        lambda layer: layer.in_router,
    ),
    "expert-activation": Refusal(
        "Quantized experts with an activation that the plugin lacks, such as `situ`",
        "the plugin has no experts with the activation {activation}",
        _FLOAT_EXPERTS,
        _LOAD,
    ),
    "other-activation": Refusal(
        "Experts whose activation the config sets, in a model where vLLM ignores that setting",
        "the config has {setting}, which vLLM's experts ignore: they compute {activation}",
        "vLLM serves this model wrongly in float too. Use it in transformers",
        _LOAD,
    ),
    "expert-output": Refusal(
        "An output quantizer on a routed expert",
        "an expert's output quantizer needs the finished sum, but vLLM adds up the ranks only "
        "after all experts",
        _NO_OUTPUT_QUANTIZER,
        _ALWAYS,
        lambda layer: layer.in_expert and layer.scheme.output,
    ),
    "experts-in-cuda-graph": Refusal(
        "Under CUDA graphs, experts that must run one at a time",
        "these experts must run one at a time, which a CUDA graph cannot capture",
        "Pass -cc.cudagraph_mode=NONE; or give them all one scheme and the same rotations, with "
        "quantized weights and with no groups along dimension 0, branch, float32 scale or "
        "dynamic per-tensor scale",
        _LOAD,
    ),
}

_MODELS = {
    "no-language-model": Refusal(
        "Anything but a transformers model with its language head, such as a traced model",
        "a model of this class cannot be exported",
        "Pass a transformers model with its language head, quantized without tracing it",
        _EXPORT,
    ),
    "dtype": Refusal(
        "A model in another dtype than float32, bfloat16 or float16",
        "it is in {dtype}, which vLLM cannot serve",
        "Cast it to float32, bfloat16 or float16",
        _COMPARING,
    ),
    "changed-model": Refusal(
        "A change that the config does not describe, such as another kind of norm",
        "the checkpoint differs from the live model at {site}. The model was changed in a way that "
        "its config does not describe, so vLLM would build another one",
        "Undo that change, or update the config",
        _EXPORT,
    ),
    "offloaded": Refusal(
        "A tensor on the meta device that accelerate has not offloaded",
        "it is on the meta device, and accelerate has no values for it",
        "Load the model with its weights, or offload it with accelerate",
        _EXPORT,
    ),
    "mixed-dtypes": Refusal(
        "A quantized layer in another dtype than the model",
        "it is in {dtype}, unlike the model",
        "Give the model one dtype",
        _EXPORT,
    ),
    "weight-read": Refusal(
        "A quantized layer whose weight the model reads, in place of calling the layer",
        "the model reads this layer's weight or bias directly, which bypasses its quantizers",
        _FLOAT_LAYER,
        _COMPARING,
    ),
    "not-by-token": Refusal(
        "A quantized layer whose input does not have one row for each token",
        "the model calls this layer on {rows} rows for {tokens} tokens, so it cannot be compared "
        "with an engine's",
        _FLOAT_LAYER,
        _COMPARING,
    ),
    "called-twice": Refusal(
        "A quantized layer that runs more than once for a token, as in a looped model",
        "the model calls this layer more than once for a token, so it cannot be compared with an "
        "engine's",
        _FLOAT_LAYER,
        _EXPORT,
    ),
    "tower-without-image": Refusal(
        "A quantized vision tower that no image can prove",
        "only an image can prove a quantized vision tower",
        "Leave it in float. For a type whose images are compared, you can instead pass the "
        "processor as `tokenizer`",
        _EXPORT,
    ),
    "no-processor": Refusal(
        "A model that takes images, with a tokenizer but no processor",
        "it takes images, and vLLM cannot start it with a tokenizer but no processor",
        "Pass the processor to `export` as `tokenizer`. For `quantize` and `convert`, put its "
        "files, such as preprocessor_config.json, in the model's folder",
        _EXPORT,
    ),
    "other-tokens": Refusal(
        "A tokenizer or processor that does not survive being saved",
        "loaded from the checkpoint as vLLM loads it, it {problem}",
        "Use a tokenizer or processor that is the same after `save_pretrained` and "
        "`from_pretrained`",
        _EXPORT,
    ),
    "rotated-pooling": Refusal(
        "A recipe that fuses rotations into a model that pools",
        "a fused rotation changes the last hidden states, which this model pools into its "
        "embeddings",
        "Use `rotation: layerwise`, or none",
        _EXPORT,
    ),
    "untied-head": Refusal(
        "In bloom, a head or embedding that is quantized or untied",
        "vLLM cannot load a head of its own for {model_type}",
        "Leave the head and the embedding in float, and tied",
        _WRITING,
    ),
    "baichuan-alibi": Refusal(
        "Baichuan with ALiBi, which the 13B models have",
        "this Baichuan model uses ALiBi. vLLM no longer has Baichuan, and llama has no ALiBi",
        "Use a 7B model, which has rotary embeddings",
        _EXPORT,
    ),
    "first-chatglm": Refusal(
        "First-generation ChatGLM",
        "this is a first-generation ChatGLM, whose prompts attend in both directions. vLLM has no "
        "such model",
        "Use ChatGLM2 or later",
        _WRITING,
    ),
    "no-equivalent": Refusal(
        "A variant of qwen, chatglm or internlm2 that the equivalent type cannot express",
        "this {model_type} model has {key} = {value!r}, but the equivalent type in vLLM and "
        "transformers computes only {needed!r}",
        _ANOTHER_MODEL,
        _WRITING,
    ),
}

# Brevitas' own export leaves out what these need.
_EXPORT_DIRECTLY = "Export the live model with `brevitas_vllm.export`"
_CONVERSIONS = {
    "unrecorded-rotation": Refusal(
        "An online rotation",
        "Brevitas' export records neither the size nor the padding of a rotation",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
    "export-without-weights": Refusal(
        "An export without weights, as online rotations leave it",
        "it has no safetensors file. Brevitas' export fails before it writes the weights of a "
        "model with online rotations",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
    "empty-export": Refusal(
        "An empty export, as dynamic integer inputs per token or tensor leave it",
        "it is empty, as Brevitas' export leaves it when it fails on dynamic integer inputs per "
        "token or tensor",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
    "unrecorded-format": Refusal(
        "Per-token minifloat inputs of a format that is not OCP or FNUZ",
        "its input format is not recorded, and none has the largest value {largest:g}",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
    "unrecorded-scale-quantizer": Refusal(
        "Dynamic groups whose scales are quantized, or that have NVFP4's format and size",
        "{evidence}, and Brevitas' export does not record a quantizer of scales",
        f"{_EXPORT_DIRECTLY}. If the scales were not quantized, pass --unquantized-scales",
        _CONVERT,
    ),
    "unrecorded-embedding": Refusal(
        "A quantized embedding, if the linear layers' scales follow no known rule",
        "its scales follow no rule by which the embedding's could be found",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
    "learned-zero-points": Refusal(
        "Learned rounding together with integer zero-points",
        "learned rounding has left each weight an integer zero-point of its own",
        "Quantize it again without --quantize-weight-zero-point",
        _CONVERT,
    ),
    "converted-departure": Refusal(
        "A model that vLLM [computes otherwise](methods.md#departures), which Brevitas evaluated "
        "without `prepare`",
        "vLLM {what}, and Brevitas evaluated this model without that, so vLLM would serve other "
        "values",
        "Quantize it with `brevitas-vllm quantize`, or call `brevitas_vllm.prepare` on the model "
        "before you quantize it",
        _CONVERT,
    ),
    "converted-baichuan": Refusal(
        "Baichuan",
        "only a Baichuan model's code says whether it normalizes its head",
        _EXPORT_DIRECTLY,
        _CONVERT,
    ),
}

_ENGINE = {
    "mla": Refusal(
        "With MLA, anything but a weight quantizer on `kv_b_proj`. `export` and `convert` warn",
        "with MLA, vLLM decodes from this layer's weight alone, but it has a bias, or more than a "
        "weight quantizer ({layer.scheme})",
        "Quantize only its weight; or serve with VLLM_MLA_DISABLE=1, which is exact but needs a "
        "far larger KV cache",
        _LOAD,
        lambda layer: (
            layer.absorbed_by_mla
            and (layer.has_bias or layer.scheme != Scheme(layer.scheme.weight))
        ),
    ),
    "mla-back-end": Refusal(
        "A quantized `kv_b_proj` on an MLA back end that reads or quantizes that weight by itself",
        "this platform's MLA would not use Brevitas' values of this weight",
        "Leave the layer in float, or serve with VLLM_MLA_DISABLE=1",
        _LOAD,
    ),
    "unserved-layer": Refusal(
        "A quantized layer that vLLM's model does not offer to the plugin",
        "it is quantized, but vLLM's {model} offers no such layer to the plugin ({count} in all)",
        _FLOAT_LAYER,
        _LOAD,
    ),
    "vllm-weight-read": Refusal(
        "A quantized layer whose `weight` vLLM's model reads, in place of calling the layer",
        "vLLM's model reads this layer's `weight`, which a packed layer does not have",
        _FLOAT_LAYER,
        _LOAD,
    ),
    "other-shape": Refusal(
        "A layer that has another shape in vLLM's model than in transformers'",
        "the checkpoint has {found}, but vLLM's layer has {needed}",
        "If config.json was edited, restore it. Otherwise leave the layer in float",
        _LOAD,
    ),
    "never-loaded": Refusal(
        "A layer of which vLLM's model asks for more than transformers' has, or loads less",
        "{suffix} is missing, since vLLM's model has loaded none into this layer",
        "Leave it in float, with any layer that vLLM fuses it with",
        _LOAD,
    ),
    "other-split": Refusal(
        "A fused layer that vLLM divides otherwise than the checkpoint does",
        "vLLM splits this layer in {partitions}, but the checkpoint has {layers}",
        "Leave those layers in float, and export again",
        _LOAD,
    ),
    "rearranged-weight": Refusal(
        "A layer whose weight vLLM's model changes while loading, beyond reordering its rows",
        "vLLM's model rearranges this layer's weight as it loads it, in a way that packed tensors "
        "cannot follow",
        _FLOAT_LAYER,
        _LOAD,
    ),
    "other-bias": Refusal(
        "A layer that has a bias in only one of vLLM and transformers",
        "vLLM builds this layer {with_or_without} a bias, unlike transformers",
        "Remove the bias or correct the config, and export again",
        _LOAD,
    ),
    "embedding-as-head": Refusal(
        "A quantized embedding that vLLM's model also uses as its head",
        "vLLM's model also uses this embedding as its head",
        "Leave the embedding in float, and export again",
        _LOAD,
    ),
    "unmarked-padding": Refusal(
        "A dynamic per-tensor scale in a CUDA graph whose padding vLLM does not mark",
        "its per-tensor scale would include the rows that pad a CUDA graph, since this engine does "
        "not say which they are",
        "Unset VLLM_MOE_SKIP_PADDING, or pass -cc.cudagraph_mode=NONE",
        _LOAD,
    ),
    "other-method": Refusal(
        "A checkpoint of a method that [has no reference](methods.md), such as bitsandbytes",
        "it is quantized with {method}, for which there is no reference to compare with. "
        "There is one for {known}",
        "Give a Brevitas checkpoint, a float one, or one of a method that has a reference",
        ("verify",),
    ),
    "method-variant": Refusal(
        "A variant of such a method that [its reference lacks](methods.md#limits)",
        "it has {what}, for which there is no reference to compare with",
        "Give a checkpoint without that",
        ("verify",),
    ),
    "fp8-attention": Refusal(
        "Such a checkpoint's FP8 KV cache, on a back end that also computes attention in FP8",
        "{backend} rounds the queries and the probabilities to FP8, and the checkpoint's library "
        "does not",
        "To verify all the rest, pass the model's dtype as kv_cache_dtype",
        ("verify",),
    ),
    "not-prepared": Refusal(
        "A model that vLLM [computes otherwise](methods.md#departures), without `prepare`",
        "vLLM {what}, so it would not serve what Brevitas evaluated",
        "Call `brevitas_vllm.prepare` on the model before you quantize it",
        ("export",),
    ),
    "not-decoder-only": Refusal(
        "A float embedding model, classifier or encoder-decoder",
        "it is not a decoder-only language model, and only those can be compared",
        _ANOTHER_MODEL,
        ("verify",),
    ),
    "remote-code": Refusal(
        "A float checkpoint of a type that transformers does not have",
        "transformers has no model type {model_type!r} to compare with, and code that comes with a "
        "checkpoint is not run",
        "Upgrade transformers, or use a conversion of the model to one of its types",
        ("verify",),
    ),
}

_ROWS: dict[str, Refusal] = (
    _QUANTIZERS | ATTENTION | _EXPERTS | _MODELS | _CONVERSIONS | _ENGINE | FEATURES | LORA
) | COMPRESSED_TENSORS
REFUSALS = {key: replace(row, key=key) for key, row in _ROWS.items()}


def check_layer(layer: LayerFacts) -> None:
    """Raise the first refusal whose rule applies."""
    for refusal in REFUSALS.values():
        if refusal.applies and refusal.applies(layer):
            raise refusal.error(layer.name, layer=layer)
