"""The refusals that concern LoRA adapters."""

from .refusal import Refusal

LORA = {
    "lora-experts-option": Refusal(
        "LoRA on quantized experts with `--fully-sharded-loras`, `--enable-moe-shared-loras` or "
        "data parallelism",
        "quantized experts cannot take adapters with {option}",
        "Leave that option out, or leave `experts` out of `--lora-target-modules`",
        ("load",),
    ),
    "lora-float32": Refusal(
        "LoRA in float32 on an NVIDIA or AMD GPU",
        "vLLM's LoRA kernels for a GPU take only float16 and bfloat16",
        "Export the model in one of those, or use the reference platform",
        ("load",),
    ),
    "lora-on-latents": Refusal(
        "An adapter on `kv_b_proj` under MLA",
        "vLLM's MLA would leave this layer's adapter out in prefill",
        "Leave it out of the adapter's targets, or set VLLM_MLA_DISABLE=1",
        ("load",),
    ),
    "adapter-variant": Refusal(
        "An adapter that is more than LoRA, such as DoRA or one with `modules_to_save`",
        "it has {setting}, which vLLM does not compute as peft does",
        "Train a plain LoRA adapter, or merge this one into the float model and quantize that",
        ("verify",),
    ),
    "adapter-ignored": Refusal(
        "An adapter with a module that matches none of the layers that the engine has LoRA for",
        "vLLM would ignore {ignored} of its {total} modules, such as {name}, which matches no "
        "layer that has LoRA in this engine",
        "Use an adapter that was saved for this model, and serve it with the options that "
        "docs/lora.md gives for its targets, such as --enable-lora-embedding-modules",
        ("load",),
    ),
    "adapter-misfit": Refusal(
        "An adapter that peft cannot load whole into the model",
        "it does not fit this model: {problem}",
        "Use an adapter that peft saved for the model that this checkpoint was made from",
        ("verify",),
    ),
    "adapter-base-weight": Refusal(
        "An adapter that comes with an embedding or a head of its own",
        "it has other values for {name} than the checkpoint, and vLLM would ignore them",
        "Put those values into the float model, and quantize it again",
        ("verify",),
    ),
    "adapter-target": Refusal(
        "An adapter on a router, on float experts or on what is no linear layer or embedding",
        "lockstep cannot compare an adapter on {name}",
        "Leave that module out of the adapter's targets",
        ("verify",),
    ),
    "adapter-not-served": Refusal(
        "An adapter that vLLM rejects, or of which it would ignore a part",
        "{problem}",
        "See docs/lora.md for the options that each kind of target needs",
        ("verify",),
    ),
}
