"""Has an engine load the adapters of a workload, before any request needs them."""

import re
from typing import Any

from ..lockstep.recordings.requests import AdapterRequest
from ..refusals import REFUSALS
from ..vllm_compat import Feature, require


def lora_request(adapter: AdapterRequest) -> Any:
    from vllm.lora.request import LoRARequest

    # vLLM keys its prefix cache by the name, and two folders may end in the same one.
    name = f"adapter-{adapter.number}"
    return LoRARequest(
        name, adapter.number, adapter.folder, is_3d_lora_weight=adapter.fused_experts
    )


def load_adapter(llm: Any, adapter: AdapterRequest) -> None:
    """vLLM would end the engine over an adapter that it rejects, and skip any unknown module."""
    require(Feature.RECORDING_LORA)
    refusal = REFUSALS["adapter-not-served"]
    if llm.llm_engine.vllm_config.lora_config is None:
        raise refusal.error(adapter.folder, problem="the engine's arguments turn LoRA off")
    by_rank = llm.collective_rpc("brevitas_load_adapter", args=(lora_request(adapter),))
    for error in (answer for answer in by_rank if isinstance(answer, str)):
        # vLLM lists every module that it knows before the ones that it does not.
        cause = " ".join(re.sub(r"\{.*\}", "its model", error).split())[:400].rstrip(".: ")
        raise refusal.error(adapter.folder, problem=f"vLLM rejects it ({cause})")
    # A pipeline stage has no use for another's layers, so only what no rank takes is lost.
    if ignored := sorted(set.intersection(*map(set, by_rank))):
        problem = f"vLLM would ignore {len(ignored)} of its modules, such as {ignored[0]}"
        raise refusal.error(adapter.folder, problem=problem)
