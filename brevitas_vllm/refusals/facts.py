"""What the table's rules need to know about a layer. Each caller fills in what it can see."""

from dataclasses import dataclass

from ..numerics.specs import Scheme


@dataclass(frozen=True)
class LayerFacts:
    name: str
    scheme: Scheme
    is_head: bool = False
    has_bias: bool = False
    in_router: bool = False
    in_expert: bool = False
    # The rest can be known only once vLLM has built its model.
    absorbed_by_mla: bool = False
    sum_is_deferred: bool = False  # The model does the all-reduce, or adds the bias, afterwards.
    outputs_reordered: bool = False  # This rank's outputs are not in the checkpoint's order.
    outputs_repeated: bool = False  # vLLM computes some outputs twice, on this rank or on two.
