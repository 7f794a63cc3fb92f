"""Which model types load from compressed-tensors, in both stock vLLM and transformers."""

from ...checkpoint.headers import CheckpointHeaders
from ...models.names import Rules, expert_of, swaps
from ...refusals import REFUSALS

_ONLY_IN_VLLM = "transformers has no model with these tensor names, and would use random weights"
_UNLOADABLE = {
    **dict.fromkeys(("qwen", "baichuan", "chatglm", "internlm2"), _ONLY_IN_VLLM),
    "bloom": "vLLM's model reorders each tensor of `query_key_value`, and fails on `weight_shape`",
}
_AS_W123: Rules = swaps({"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})
# Each type has its own loaders for experts, and some skip these tensors without an error. So only
# the types that are tested convert. Each has the renaming that the loaders need.
TYPES_WITH_EXPERTS: dict[str, Rules] = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe", "llama4"), ()),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe"), ()),
    "hunyuan_v1_moe": (),
    "mixtral": _AS_W123,
}


def check_model_type(checkpoint: CheckpointHeaders) -> None:
    model_type = checkpoint.manifest.model_type
    if cause := _UNLOADABLE.get(model_type or ""):
        raise REFUSALS["ct-model-type"].error(f"This {model_type} model", cause=cause)
    experts = (name for name in checkpoint.headers if expert_of(name) is not None)
    if model_type not in TYPES_WITH_EXPERTS and (name := next(experts, None)):
        raise REFUSALS["ct-experts"].error(name.rpartition(".")[0], model_type=model_type)
