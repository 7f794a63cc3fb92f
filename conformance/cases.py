"""What the suite runs: the engines that it starts, and the handler types that it judges."""

from dataclasses import dataclass
from itertools import product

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

    @property
    def model(self) -> tuple[str, str, str]:
        return self.table, self.architecture, self.dtype

    @property
    def engine(self) -> str:
        layout = f"tp{self.tp}" + (f"pp{self.pp}" if self.pp > 1 else "")
        return f"{self.architecture}-{self.dtype}-{layout}"

    def __str__(self) -> str:
        return f"{self.table}-{self.engine}"


DEFAULT = [
    *(Case("schemes", *case) for case in product(("llama", "qwen2"), ("fp32", "bf16"), (1, 2))),
    # These add vLLM's other classes of linear layer.
    Case("schemes", "opt", "fp32", 2),
    Case("schemes", "phi3", "fp16", 2),
    Case("features", "llama", "bf16", 2),
    Case("features", "qwen2", "fp32", 3),
    Case("features", "mistral", "fp32", 4),
    Case("features", "mistral", "fp32", 1, pp=2),
    Case("quantizers", "qwen2", "bf16", 2),
    *(Case("recipes", "llama", dtype, 2) for dtype in ("bf16", "fp32")),
]

_LAYOUTS = (1, 1), (2, 1), (3, 1), (4, 1), (2, 2)
_CROSS_PRODUCT = [
    *product(("schemes", "features", "quantizers"), ("llama", "qwen2"), ("fp32", "bf16")),
    *product(("recipes",), ("llama",), ("fp32", "bf16")),
]
_FLOAT16 = [Case(table, "llama", "fp16", 2) for table in ("schemes", "features", "quantizers")]
_PRODUCT = [Case(*model, *layout) for model in _CROSS_PRODUCT for layout in _LAYOUTS]
FULL = list(dict.fromkeys([*_PRODUCT, *_FLOAT16, *DEFAULT]))
