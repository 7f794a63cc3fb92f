"""Where vLLM knowingly computes something else than a checkpoint's own library does.

A departure changes either quantized layers or a model's architecture. `methods/departures.py` and
`models/departures.py` have the function that follows each, under its name here.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Departure:
    what: str  # It follows the word vLLM.
    avoid: str = ""  # It follows the words "to avoid it", if there is a way.


DEPARTURES = {
    "fp8-requantized": Departure(
        "requantizes the parts of a fused FP8 layer to the largest of their scales",
        "quantize with a scale for each channel or block",
    ),
    "ue8m0-requantized": Departure(
        "requantizes block FP8 to scales that are powers of two, for DeepGEMM",
        "set VLLM_USE_DEEP_GEMM_E8M0=0",
    ),
    "nvfp4-shared-scale": Departure(
        "applies one global scale to all parts of a fused NVFP4 layer; in an expert, the gate's",
        "quantize with a tool that gives those parts one global scale",
    ),
    "shared-input-scale": Departure(
        "gives one static input scale to all of a block's experts, or all parts of a fused layer",
        "quantize with dynamic input scales, or for NVFP4, pass --moe-backend cutlass",
    ),
    "float-activations": Departure(
        "leaves the activations in float, if it has only a weight-only kernel such as Marlin",
        "set VLLM_STRICT_QUANT_SCHEME=1, with which vLLM refuses such a kernel",
    ),
    "mxfp4-activations": Departure(
        "quantizes the activations of a weight-only MXFP4 layer, if it has a kernel for that",
        "pass --linear-backend marlin",
    ),
    "wider-window": Departure("makes the sliding window of Cohere's models one token wider"),
    "latent-epsilon": Departure("normalizes MLA's latents with rms_norm_eps, and not with 1e-6"),
    "bfloat16-xielu": Departure("holds the parameters of xIELU in bfloat16, in any model"),
    "exact-gelu": Departure("computes BLOOM's GELU with erf, and not with tanh"),
}
