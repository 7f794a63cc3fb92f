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
    layers = (layer for layer in checkpoint.layers.values() if layer.scheme.weight)
    counts = Counter((x.scheme.weight, chosen.get(x.name, "dequantized weights")) for x in layers)
    for (spec, args), count in counts.items():
        yield f"{count} layer{'s' * (count > 1)} of {spec}: written as {args}."
    yield "Proved: compressed-tensors reads back exactly Brevitas' weight for each."
    yield (
        "Not proved: what an engine computes from those weights, since it chooses its own kernels. "
        "Run `brevitas-vllm verify` on the result, on the device that will serve it."
    )


def _in_vllm(chosen: Mapping[str, WeightArgs]) -> Iterator[str]:
    schemes = dict.fromkeys(chosen.values())
    for args in schemes:
        is_unusual = not args.is_nvfp4 and (args.num_bits, args.symmetric) not in _MARLIN
        if is_unusual:
            yield f"Marlin, vLLM's usual kernel, does not take {args}, so fewer devices serve it."
        # vLLM's Triton kernel for ROCm takes the same integers as Marlin.
        if is_unusual or args.is_nvfp4:
            fits_conch = args.num_bits == 8 and args.group_size in (None, 128)
            remedy = ", unless conch-triton-kernels is installed" * fits_conch
            yield f"vLLM has no kernel for {args} on an MI300X{remedy}."
    if not all(args.symmetric for args in schemes):
        yield (
            "On an H100, vLLM prefers Machete, which rounds weights with zero-points differently "
            "from Brevitas."
        )
    yield (
        "On an H100, vLLM prefers Humming to Marlin, and Humming adds partial sums in 16 bits. "
        "To get Marlin, serve with --linear-backend marlin --moe-backend marlin."
    )


def _in_transformers(
    checkpoint: CheckpointHeaders, chosen: Mapping[str, WeightArgs]
) -> Iterator[str]:
    schemes = set(chosen.values())
    experts = (n.rpartition(".")[0] for n in checkpoint.headers if expert_of(n) is not None)
    if any(name not in chosen or not chosen[name].symmetric for name in experts):
        yield "transformers 5.25 fails on most types' float experts, and on those with zero-points."
    if any(args.is_nvfp4 and expert_of(name) is not None for name, args in chosen.items()):
        yield (
            "Do not load this in transformers 5.25. It leaves out the global scales of NVFP4 "
            "experts, and runs with other weights without an error."
        )
    if len(schemes) > 1:
        if not all(args.symmetric for args in schemes):
            yield "transformers 5.25 fails on zero-points in a checkpoint with several schemes."
        yield "Never give transformers dequantize=True, as it would read all layers by one scheme."


def caveats(checkpoint: CheckpointHeaders, chosen: Mapping[str, WeightArgs]) -> Iterator[str]:
    if checkpoint.manifest.dtype == "float32":
        yield (
            "vLLM's kernels for this format take only 16 bits, so it would round this float32 "
            "model's scales and weights. To serve what Brevitas evaluated, quantize in 16 bits."
        )
    yield from _in_vllm(chosen)
    yield from _in_transformers(checkpoint, chosen)
    if caveat := architecture_of(checkpoint.manifest.model_type).caveat:
        yield caveat
