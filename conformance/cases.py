"""What the suite runs: the engines that it starts, and the handler types that it judges."""

from dataclasses import dataclass
from itertools import product

from brevitas_vllm_fixtures.architectures import ARCHITECTURES, EXPERTS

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


@dataclass(frozen=True)
class Case:
    """One engine start, on a model that has every row of one of the fixtures' tables."""

    table: str
    architecture: str
    dtype: str
    tp: int
    pp: int = 1
    expert_parallel: bool = False

    @property
    def model(self) -> tuple[str, str, str]:
        return self.table, self.architecture, self.dtype

    @property
    def engine(self) -> str:
        layout = f"{'ep' if self.expert_parallel else 'tp'}{self.tp}" + (
            f"pp{self.pp}" if self.pp > 1 else ""
        )
        return f"{self.architecture}-{self.dtype}-{layout}"

    def __str__(self) -> str:
        return f"{self.table}-{self.engine}"


_WITH_EXPERTS = [name for name, row in ARCHITECTURES.items() if row.kind == EXPERTS]
# Their loaders reorder, transpose or stack what the algorithms leave behind.
_REARRANGING = "bloom", "falcon_new", "mixtral", "gpt2"

DEFAULT = [
    *(Case("schemes", *case) for case in product(("llama", "qwen2"), ("fp32", "bf16"), (1, 2))),
    Case("schemes", "phi3", "fp16", 2),
    Case("features", "llama", "bf16", 2),
    Case("features", "qwen2", "fp32", 3),
    Case("features", "mistral", "fp32", 4),
    Case("features", "mistral", "fp32", 1, pp=2),
    Case("quantizers", "qwen2", "bf16", 2),
    *(Case("recipes", "llama", dtype, 2) for dtype in ("bf16", "fp32")),
    *(Case("types", name, "fp32", 2) for name in ARCHITECTURES if name not in ("llama", "qwen2")),
    Case("types", "qwen2_moe", "bf16", 2, expert_parallel=True),
    *(Case("algorithms", name, "fp32", 2) for name in _REARRANGING),
]

_LAYOUTS = (1, 1), (2, 1), (3, 1), (4, 1), (2, 2)
_CROSS_PRODUCT = [
    *product(("schemes", "features", "quantizers"), ("llama", "qwen2"), ("fp32", "bf16")),
    *product(("recipes",), ("llama",), ("fp32", "bf16")),
]
_FLOAT16 = [Case(table, "llama", "fp16", 2) for table in ("schemes", "features", "quantizers")]
_PRODUCT = [Case(*model, *layout) for model in _CROSS_PRODUCT for layout in _LAYOUTS]
_TYPES = [
    *(Case("types", name, "fp32", tp) for name in ARCHITECTURES for tp in (1, 2)),
    *(Case("types", name, "bf16", 2) for name in ARCHITECTURES),
    *(Case("types", name, "fp32", 2, expert_parallel=True) for name in _WITH_EXPERTS),
    *(Case("types", "mixtral", "fp32", *layout) for layout in ((4, 1), (2, 2))),
    *(Case("algorithms", name, "fp32", 1) for name in _REARRANGING),
    *(
        Case("algorithms", name, "fp32", 2)
        for name in ("falcon", "falcon_plain", "internlm2", "qwen")
    ),
    Case("algorithms", "mixtral", "fp32", 2, expert_parallel=True),
]
FULL = list(dict.fromkeys([*_PRODUCT, *_FLOAT16, *_TYPES, *DEFAULT]))
