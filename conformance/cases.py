"""What the suite runs: the engines that it starts, and the handler types that it checks."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from brevitas_vllm.kernels.choice import kernels
from brevitas_vllm.vllm_compat.contracts.engines import VOCABULARY_LORA
from brevitas_vllm_fixtures.methods import METHOD_FORMATS
from brevitas_vllm_fixtures.model_types import LONG_CONFIGS, MODEL_TYPES, RECURRENT

# Our names for the classes in Brevitas' list of inference handlers, in its spelling.
HANDLERS = {
    "int_weight": "IntWeightInferencetHandler",
    "group_int_weight": "GroupwiseIntWeightInferenceHandler",
    "float_weight": "FloatWeightInferencetHandler",
    "group_float_weight": "GroupwiseFloatWeightInferenceHandler",
    "static_int_input": "IntInferenceHandler",
    "dynamic_int_input": "DynamicIntInferenceHandler",
    "group_int_input": "GroupwiseIntInferenceHandler",
    "static_float_input": "FloatInferencetHandler",
    "dynamic_float_input": "DynamicFloatInferenceHandler",
    "group_float_input": "GroupwiseFloatInferenceHandler",
}

# Kernels to force together, each of which must then be seen to run. Without a GPU, `--full` runs
# Triton's in its interpreter. A kernel that another package registers gets a case of its own.
KERNELS: dict[str, tuple[str, ...]] = {
    "portable": ("portable",),
    "cpu": ("cpu_w8a8", "cpu_decode", "cpu_quantizer"),
    "triton": ("triton_scaled", "triton_decode", "triton_quantizer", "triton_hadamard"),
    "grouped": ("triton_scaled", "triton_decode", "triton_quantizer"),
    "triton_attention": ("triton_attention", "triton_quantizer"),
}
_LISTED = {name for names in KERNELS.values() for name in names}
KERNELS |= {kernel.name: (kernel.name,) for kernel in kernels() if kernel.name not in _LISTED}

# These two take the place of a table's name, for a float model and for a user's checkpoint.
CONTROL, OWN = "control", "checkpoint"
# In this table, a case has a checkpoint of another method in the place of an architecture.
METHODS = "methods"
# vLLM's mode for a CPU, which traces the whole model once.
_COMPILE_ON_CPU = {"mode": 2, "backend": "inductor"}
_SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}
# The ways to run with LoRA on, and their engine arguments. All but `unused` serve two adapters.
LORA_MODES: dict[str, dict[str, Any]] = {
    "adapters": {},
    "sharded": {"fully_sharded_loras": True},
    # A model whose own layout of adapters is the fused one then gets vLLM's layer for that.
    "fused": {"enable_mixed_moe_lora_format": False},
    "unused": {"enable_lora": True}
    | ({VOCABULARY_LORA.name: True} if VOCABULARY_LORA.is_expected() else {}),
}


@dataclass(frozen=True)
class Case:
    """One engine start, on a model that has every row of one of the fixtures' tables."""

    table: str
    architecture: str
    dtype: str
    tp: int
    pp: int = 1
    expert_parallel: bool = False
    kernels: str | None = None  # a key of `KERNELS`
    compiled: bool = False
    # Whether it runs every workload, on a model with a long context. Others run the short one.
    workloads: bool = False
    # Whether its heads have sizes that a GPU's back ends take. On an accelerator, every case's do.
    real_heads: bool = False
    lora: str | None = None  # a key of `LORA_MODES`
    seed: int = 0  # added to the run's seed
    folder: Path | None = None

    @property
    def model(self) -> "Case":
        """Cases that are equal in this share a model."""
        plain = replace(self, kernels=None, compiled=False, lora=None)
        return replace(plain, tp=1, pp=1, expert_parallel=False)

    def shape(self, device: str) -> dict[str, Any]:
        """The arguments for `tiny_model`, for an engine on this type of device."""
        long = LONG_CONFIGS[self.architecture] if self.workloads else {}
        return {**long, "real_heads": self.real_heads or device != "cpu"}

    def engine_args(self, device: str) -> dict[str, Any]:
        arguments: dict[str, Any] = {"pipeline_parallel_size": self.pp}
        arguments["enable_expert_parallel"] = self.expert_parallel
        arguments |= {} if self.folder else _SMALL_CACHE
        arguments |= LORA_MODES[self.lora] if self.lora else {}
        # On a GPU, the workloads run as vLLM would serve them: compiled, and in CUDA graphs.
        if self.compiled or ((self.workloads or self.folder) and device == "cuda"):
            arguments["enforce_eager"] = False
            arguments |= {"compilation_config": _COMPILE_ON_CPU} if device == "cpu" else {}
        return arguments

    @property
    def control(self) -> "Case":
        return replace(self, table=CONTROL, kernels=None, compiled=False, lora=None)

    @property
    def layout(self) -> str:
        layout = f"{'ep' if self.expert_parallel else 'tp'}{self.tp}"
        layout += f"pp{self.pp}" * (self.pp > 1) + f"_{self.kernels}" * bool(self.kernels)
        layout += "_compiled" * self.compiled + "_workloads" * self.workloads
        layout += "_real_heads" * self.real_heads
        layout += f"_lora_{self.lora}" * bool(self.lora)
        return layout + f"_seed{self.seed}" * bool(self.seed)

    def __str__(self) -> str:
        return f"{self.table}-{self.architecture}-{self.dtype}-{self.layout}"


def case_of(item: Any) -> Case | None:
    """An engine test is one with a `case` parameter."""
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


_WITH_EXPERTS = [name for name, row in MODEL_TYPES.items() if row.has_experts]
# vLLM's loaders for these types reorder, transpose or stack tensors, and must do the same to those
# that SmoothQuant, SVDQuant and rotations add.
_REARRANGING = "bloom", "falcon_new", "mixtral", "gpt2"

_FOR_TP_4 = (
    *("gemma2", "gemma3", "gemma4", "gemma4_moe", "gpt_oss", "llama4", "deepseek_v3", "glm4_moe"),
    *("mistral3", "qwen3_vl", "qwen3_vl_moe"),
    *(name for name, row in MODEL_TYPES.items() if row.kind == RECURRENT),
)
# vLLM copies, repeats or regroups rows of these types' layers, or loads their experts another way.
_SECTIONED = "gemma4_moe", "granitemoehybrid", "qwen3_5", "llama4", "gpt_oss"
# Between them, these have every activation, bias and weighting of grouped experts.
_GROUPED = "mixtral", "gpt_oss", "llama4", "gemma4_moe", "nemotron_h"

_FOR_GPUS = "triton", "grouped", "triton_attention", "vllm_mixed", "vllm_scaled"
_FOR_OTHER_DEVICES = ("cpu",) if torch.cuda.is_available() else _FOR_GPUS


def _kernel_case(name: str) -> Case:
    table = "attention" if name == "triton_attention" else "kernels"
    return Case(table, "mixtral" if name == "grouped" else "llama", "bf16", 1, kernels=name)


# These are in the default tier where there is a GPU.
GPU_CASES = [_kernel_case(name) for name in _FOR_GPUS]


def _method_cases(tp: int, **more: Any) -> list[Case]:
    """AutoRound writes GPTQ and AWQ in float16."""
    dtypes = {name: "fp16" if name in ("gptq", "awq") else "bf16" for name in METHOD_FORMATS}
    return [Case(METHODS, name, dtype, tp, **more) for name, dtype in dtypes.items()]


_DEFAULT = [
    *(case for case in _method_cases(2) if case.architecture != "quark_int8"),
    *(Case("schemes", *case, 2) for case in product(("llama", "qwen2"), ("fp32", "bf16"))),
    Case("schemes", "llama", "fp32", 1),
    Case("schemes", "qwen2", "bf16", 1),
    Case("schemes", "phi3", "fp16", 2),
    Case("features", "llama", "bf16", 2),
    Case("features", "qwen2", "fp32", 3),
    Case("features", "mistral", "fp32", 4),
    Case("features", "mistral", "fp32", 1, pp=2),
    Case("quantizers", "qwen2", "bf16", 2),
    Case("recipes", "llama", "bf16", 2),
    Case("nvfp4", "qwen2_moe", "bf16", 2, expert_parallel=True),
    *(
        Case("types", name, "fp32", 2)
        for name in MODEL_TYPES
        if name not in ("llama", "llama_wide")
    ),
    Case("types", "qwen2_moe", "bf16", 2, expert_parallel=True),
    # No GPU has MLA or gated delta layers in float32.
    Case("types", "deepseek_v2", "bf16", 2, real_heads=True),
    Case("types", "qwen3_next", "bf16", 2),
    *(Case("algorithms", name, "fp32", 2) for name in _REARRANGING),
    *(_kernel_case(name) for name in KERNELS if name not in _FOR_OTHER_DEVICES),
    Case("kernels", "mixtral", "bf16", 2, compiled=True),
    Case("attention", "llama", "fp32", 2),
    Case("attention", "qwen2", "bf16", 2),
    Case("attention", "mistral", "bf16", 1, workloads=True),
    Case("lora", "llama", "fp32", 2, lora="adapters"),
    Case("kernels", "llama", "bf16", 1, workloads=True),
    Case("types", "llama", "fp32", 2, workloads=True),
    Case("types", "mistral", "fp32", 1, workloads=True),
    Case("types", "mixtral", "bf16", 2, workloads=True),
    Case("types", "deepseek_v2", "fp32", 2, workloads=True),
    Case("types", "granitemoehybrid", "fp32", 1, workloads=True),
]

_LAYOUTS = (1, 1), (2, 1), (3, 1), (4, 1), (2, 2)
_CROSS_PRODUCT = [
    *product(("schemes", "features", "quantizers"), ("llama", "qwen2"), ("fp32", "bf16")),
    *product(("recipes",), ("llama",), ("fp32", "bf16")),
]
_FLOAT16 = [Case(table, "llama", "fp16", 2) for table in ("schemes", "features", "quantizers")]
_PRODUCT = [Case(*model, *layout) for model in _CROSS_PRODUCT for layout in _LAYOUTS]
_TYPES = [
    *(Case("types", name, "fp32", tp) for name in MODEL_TYPES for tp in (1, 2)),
    *(Case("types", name, "fp32", 4) for name in _FOR_TP_4),
    *(Case("types", name, "bf16", 2) for name in MODEL_TYPES),
    *(Case("types", name, "fp32", 2, real_heads=True) for name in MODEL_TYPES),
    *(Case(table, "llama", "bf16", 2, real_heads=True) for table, *_ in _CROSS_PRODUCT),
    *(Case("types", name, "fp32", 2, expert_parallel=True) for name in _WITH_EXPERTS),
    *(Case("types", "mixtral", "fp32", *layout) for layout in ((4, 1), (2, 2))),
    *(Case("algorithms", name, "fp32", 1) for name in _REARRANGING),
    *(
        Case("algorithms", name, "fp32", 2)
        for name in ("falcon", "falcon_plain", "internlm2", "qwen", *_SECTIONED)
    ),
    Case("algorithms", "mixtral", "fp32", 2, expert_parallel=True),
    Case("kernels", "mixtral", "bf16", 2, expert_parallel=True, kernels="grouped"),
    *(Case("kernels", name, "bf16", 2, kernels="grouped") for name in _GROUPED),
    _kernel_case("triton"),
    Case("schemes", "llama", "bf16", 2, compiled=True),
]
_WORKLOADS = [
    *(
        Case("types", *case, workloads=True)
        for case in product(LONG_CONFIGS, ("fp32", "bf16"), (1, 2))
    ),
    Case("kernels", "llama", "bf16", 1, compiled=True, workloads=True),
]
_ATTENTION = [
    *(
        Case("attention", "llama", *case, workloads=True)
        for case in product(("fp32", "bf16"), (1, 2))
    ),
    # At TP 4, the ranks share KV heads.
    *(Case("attention", "qwen2", "bf16", *layout) for layout in ((4, 1), (1, 2))),
    *(
        Case("attention", name, "fp32", 2)
        for name in ("gpt2", "opt", "qwen3", "gemma3_text", "qwen3_5")
    ),
    Case("attention", "phi3", "fp16", 2),
    Case("attention", "llama", "bf16", 2, compiled=True),
    _kernel_case("triton_attention"),
]
_LORA = [
    Case("lora", "llama", "fp16", 1, lora="adapters"),
    Case("lora", "llama", "fp32", 1, pp=2, lora="adapters"),
    Case("lora", "llama", "fp32", 4, lora="adapters"),
    Case("lora", "llama", "bf16", 2, compiled=True, lora="adapters"),
    Case("lora", "llama", "bf16", 2, lora="sharded"),
    Case("lora", "llama", "fp32", 2, lora="unused"),
    Case("features", "llama", "bf16", 2, lora="adapters"),
    Case("attention", "llama", "fp32", 2, lora="adapters"),
    Case("types", "llama", "fp32", 2, workloads=True, lora="adapters"),
    *(Case("types", name, "fp32", 2, lora="adapters") for name in ("phi3", "mixtral", "qwen2_moe")),
    Case("types", "qwen2_moe", "bf16", 2, expert_parallel=True, lora="adapters"),
    Case("types", "gpt_oss", "fp32", 2, lora="fused"),
    Case("types", "deepseek_v2", "fp32", 2, lora="adapters"),
    Case("kernels", "mixtral", "bf16", 1, kernels="grouped", lora="adapters"),
]
_METHODS = [
    *_method_cases(1),
    *_method_cases(2),
    *_method_cases(2, expert_parallel=True),
    *_method_cases(2, workloads=True),
]
_SCALES = [
    *(Case("scales", "llama", *case) for case in product(("fp32", "bf16"), (1, 2))),
    *(Case("scales", "llama", "bf16", tp) for tp in (3, 4)),
    Case("scales", "phi3", "fp16", 2),
    Case("scales", "mixtral", "bf16", 2),
    *(Case("nvfp4", "mixtral", "bf16", tp) for tp in (1, 2)),
    Case("nvfp4", "mixtral", "bf16", 2, compiled=True),
]
_FULL = *_METHODS, *_PRODUCT, *_SCALES, *_FLOAT16, *_TYPES, *_WORKLOADS, *_ATTENTION, *_LORA
# Each case has one tier. Nothing else decides whether it runs, but for what a user selects.
TIERS = dict.fromkeys(_FULL, "full") | dict.fromkeys(_DEFAULT, "default")


def cases_for(*, full: bool) -> list[Case]:
    return [case for case, tier in TIERS.items() if full or tier == "default"]
