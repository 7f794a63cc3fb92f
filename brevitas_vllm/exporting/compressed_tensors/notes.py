"""What `convert --to compressed-tensors` tells the user about the result."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ...checkpoint.headers import CheckpointHeaders
from ...models.architectures import architecture_of
from ...models.names import expert_of
from .schemes import WeightArgs

# The bit widths that Marlin takes, with whether the weights are symmetric.
_MARLIN = {(4, True), (4, False), (8, True)}


def summary(checkpoint: CheckpointHeaders, chosen: Mapping[str, WeightArgs]) -> Iterator[str]:
    counts = Counter((checkpoint.layers[name].scheme.weight, args) for name, args in chosen.items())
    for (spec, args), count in counts.items():
        yield f"{count} layer{'s' * (count > 1)} of {spec}: written as {args}."
    yield "Proved: compressed-tensors decompresses each of them to exactly Brevitas' weight."


def caveats(checkpoint: CheckpointHeaders, chosen: Mapping[str, WeightArgs]) -> Iterator[str]:
    schemes = dict.fromkeys(chosen.values())
    if checkpoint.manifest.dtype == "float32":
        yield (
            "vLLM's kernels for this format take only 16 bits, so it would round this float32 "
            "model's scales and weights. To serve just what Brevitas evaluated, quantize in 16 bits."
        )
    for args in schemes:
        if (args.num_bits, args.symmetric) not in _MARLIN:
            yield f"Marlin, vLLM's usual kernel, does not take {args}, so fewer devices serve it."
    if len(schemes) > 1:
        yield "In transformers, do not pass dequantize=True: it reads all layers by one scheme."
    if caveat := architecture_of(checkpoint.manifest.model_type).caveat:
        yield caveat
