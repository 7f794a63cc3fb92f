"""What the suite runs: the engines that it starts, and the handler types that it judges."""

from dataclasses import dataclass
from itertools import product

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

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
    """One engine start. Its model has a block for each scheme, and so every handler type."""

    architecture: str
    dtype: str
    tp: int

    def __str__(self) -> str:
        return f"{self.architecture}-{self.dtype}-tp{self.tp}"


CASES = [
    *(Case(*case) for case in product(("llama", "qwen2"), ("fp32", "bf16"), (1, 2))),
    # These add float16, vLLM's native models, and its other classes of linear layer.
    Case("mistral", "fp16", 2),
    Case("opt", "fp32", 2),
    Case("phi3", "fp32", 2),
]
