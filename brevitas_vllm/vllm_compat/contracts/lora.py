"""LoRA adapters on quantized layers."""

from ..features import Feature
from .declaring import MOE, Table

_MANAGER = "vllm.lora.model_manager:LoRAModelManager"
_WORKER_MANAGER = "vllm.lora.worker_manager:WorkerLoRAManager"
_PUNICA = "vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase"

_lora = Table(Feature.LORA)
CREATE_LORA_MODULES = _lora.replacement(
    f"{_MANAGER}._create_lora_modules",
    "self",
    why="vLLM wraps only layers with a `weight`, so ours need one while this runs.",
)
LOAD_ADAPTER = _lora.replacement(
    f"{_WORKER_MANAGER}._load_adapter",
    "self lora_request",
    why="An adapter must be checked before vLLM evicts another to make room for it.",
)
ADAPTER_MANAGER = _lora.attribute(
    f"{_WORKER_MANAGER}._adapter_manager", why="It has the layers that an adapter must match."
)
WEIGHTS_FOR_LAYER = _lora.call(
    f"{_MANAGER}._get_lora_layer_weights",
    "self lora_model module_name",
    why="Only vLLM's own lookup knows all the spellings that it accepts for a layer's name.",
)
_lora.call("vllm.lora.layers:VocabParallelEmbeddingWithLoRA.forward", "self x")
_lora.attributes(_MANAGER, "model modules device packed_modules_mapping packed_modules lora_config")
_lora.attributes("vllm.lora.lora_model:LoRAModel", "loras is_3d_lora_weight")
_lora.attributes("vllm.config:LoRAConfig", "enable_mixed_moe_lora_format")

_experts = Table(Feature.EXPERT_LORA)
REPLACE_QUANT_METHOD = _experts.call(
    f"{MOE}.routed_experts:RoutedExperts._replace_quant_method",
    "self quant_method",
    why="vLLM's LoRA layer would put its own kernels in the place of our method.",
)
BASE_MODEL = _experts.attribute(
    "vllm.lora.layers:FusedMoE3DWithLoRA._base_model",
    why="vLLM interleaves the outputs of gate and up for one model, which it knows by this name.",
)
TOKEN_SLOTS = _experts.attribute(
    f"{_PUNICA}._token_lora_indices",
    why="The public property cuts the buffer to one batch's length, which a graph would keep.",
)
_experts.attributes(
    "vllm.lora.layers:FusedMoE3DWithLoRA",
    "base_layer punica_wrapper tp_size fully_sharded enable_moe_shared_loras "
    "w13_lora_a_stacked w13_lora_b_stacked w2_lora_a_stacked w2_lora_b_stacked",
)
_experts.attributes(f"{MOE}.fused_moe_method_base:FusedMoEMethodBase", "moe_kernel")
_experts.attributes(f"{MOE}.config:FusedMoEConfig", "dp_size")

_reference = Table(Feature.REFERENCE_LORA)
LOGIT_SLOTS = _reference.attribute(f"{_PUNICA}._sampler_indices", why=TOKEN_SLOTS.why)
_reference.subclass(
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU",
    "reference_platform.lora:ReferencePunicaWrapper",
    "add_shrink add_expand add_lora_embedding add_lora_logits",
)
