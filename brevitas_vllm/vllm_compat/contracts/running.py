"""The methods of a worker that replace, discard or save the weights of a running model."""

from ..features import Feature
from .declaring import MOE, Table

_WORKER = "vllm.v1.worker.gpu_worker:Worker"

_reloading = Table(Feature.RELOADING)
RELOAD_WEIGHTS = _reloading.replacement(
    f"{_WORKER}.reload_weights",
    "self weights_iterator weights_path is_checkpoint_format",
    why="vLLM reloads parameters, and would count a layer of ours as loaded at once.",
)
LARGEST_RELOAD = _reloading.call(
    "vllm.v1.worker.extensible_kv_cache:max_layer_reload_bytes",
    "model",
    why="vLLM lends a reload memory by its largest layer, and ours are hidden from it.",
)
LORA_NAME_PREFIX = _reloading.attribute(
    f"{MOE}.routed_experts:RoutedExperts.lora_base_layer_prefix",
    why="Under LoRA, these releases expect peft's names for experts, and skip a checkpoint's.",
    releases="<0.36",
)
_reloading.attributes("vllm.config:ParallelConfig", "distributed_executor_backend")

SLEEP = Table(Feature.SLEEP).replacement(
    f"{_WORKER}.sleep",
    "self level",
    why="After level 2, vLLM would serve whatever is in the memory of the discarded weights.",
)

READ_PARAMETERS = [
    Table(Feature.SAVING_CHECK).attribute(
        f"{_WORKER}.{name}", why="It sees only parameters, and packed weights are buffers."
    )
    for name in (
        "save_sharded_state",
        "save_tensorized_model",
        "compute_weight_checksums",
        "reset_weights",
    )
]
