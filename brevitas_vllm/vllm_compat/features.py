"""The parts of the product that a change in vLLM can break, each without the others."""

from enum import StrEnum

from ..errors import RefusedError
from ..refusals import REFUSALS
from ..utils.packages import installed


class Feature(StrEnum):
    SERVING = "serving a Brevitas checkpoint"
    EXPERTS = "quantized experts"
    SHARED_EXPERTS = "shared experts that exchange scales between ranks"
    MLA = "serving a model with MLA"
    BATCH_SCALES = "dynamic per-tensor scales"
    ATTENTION = "quantized attention"
    LORA = "LoRA"
    EXPERT_LORA = "LoRA on quantized experts"
    RELOADING = "reloading weights"
    SLEEP = "sleep"
    DRAFTS = "speculative decoding"
    ENGINES = "verify, replay, evaluate and the suite"
    RECORDING_EXPERTS = "verifying experts"
    RECORDING_METHODS = "verifying other quantization methods"
    RECORDING_MLA = "verifying MLA"
    RECORDING_LORA = "verifying adapters"
    SCORING = "evaluate"
    SEVERAL_MACHINES = "verifying on several machines"
    REFERENCE_PLATFORM = "the reference platform"
    REFERENCE_EXPERTS = "experts on the reference platform"
    REFERENCE_MLA = "MLA on the reference platform"
    REFERENCE_RECURRENT = "recurrent layers on the reference platform"
    REFERENCE_METHODS = "other quantization methods on the reference platform"
    REFERENCE_LORA = "LoRA on the reference platform"
    REFERENCE_DRAFTS = "speculative decoding on the reference platform"
    # Nothing is refused for the following. docs/conformance.md says what happens without each.
    FP8_CACHE = "the FP8 KV cache of quantized attention"
    VLLM_KERNELS = "using vLLM's own kernels"
    QUICK_STARTS = "quick starts of engines on a CPU"
    CPU_LOOPS = "faster norms and float layers on the reference platform"
    BATCH_ORDER = "recording a batch that a GPU's model runner has sorted"
    REPLAYING_OPS = "replaying a norm or a rotary embedding"
    SAVING_CHECK = "the refusal to save packed weights"
    EXPORT_CHECK = "the refusal of an unconverted export"

    @property
    def is_of_reference_platform(self) -> bool:
        return self.name.startswith("REFERENCE_")

    def refusal(self, problem: str) -> RefusedError:
        vllm = f"vLLM {installed('vllm')}"
        return REFUSALS["changed-vllm"].error(vllm, feature=self, problem=problem)
