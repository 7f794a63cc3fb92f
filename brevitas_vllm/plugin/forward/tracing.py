"""Shows the recorder what our layers compute, as `vllm_utils.tracing` defines it.

All of it is hooks on our own modules, so a layer that nobody traces pays nothing. The hooks are
inside our custom operator, and so they run in a compiled engine too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...models.names import expert_of
from ...numerics.sharding import Shard
from ...numerics.tensors import Quantized
from ...vllm_utils.observing import observe
from ...vllm_utils.tracing import LinearCall, OnCall, OutputQuantization
from .activation_ops import TransformOp, local_features
from .expert_adapters import ExpertAdapters
from .fused_linear import FusedLinear, KernelGroup
from .grouped_linear import ExpertMultipliers, GroupedLinear
from .logical_layer import OutputSlice
from .output_quantizers import OutputQuantizers


def _watch_operands(kernel: nn.Module) -> list[Quantized | None]:
    """A list that gets the codes of each call, exactly as the kernel is handed them."""
    operands: list[Quantized | None] = []

    def keep(_: nn.Module, args: tuple[Any, ...]) -> None:
        codes = replace(args[0], values=None) if isinstance(args[0], Quantized) else None
        observe(lambda copy: operands.append(copy and copy.widened()), codes)

    kernel.register_forward_pre_hook(keep)
    return operands


def _columns(values: Tensor, output_slice: OutputSlice, offset: int = 0) -> Tensor:
    """A logical layer's outputs without padding. `values` begins at the column `offset`."""
    start = output_slice.outputs.start - offset
    return values[:, start : start + len(output_slice.out_indices)]


def _trace_group(group: KernelGroup, shard: Shard, on_call: OnCall) -> dict[str, str]:
    operands = _watch_operands(group.kernel)
    transforms = [op for op in group.ops if isinstance(op, TransformOp)]

    def report(x: Tensor, output: Tensor, *transformed: Tensor) -> None:
        quantized = operands.pop()
        for each in group.output_slices:
            call = LinearCall(
                x,
                shard,
                _columns(output, each, group.outputs.start),
                each.out_indices,
                transformed,
                quantized,
                kernels=group.kernel_names,
                first_column=each.outputs.start,
            )
            on_call(each.name, call)

    def after_forward(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x, results = args[:2]
        transformed = (local_features(results[op], op.result_shard) for op in transforms)
        observe(report, x, output, *transformed)

    group.register_forward_hook(after_forward)
    return {each.name: group.kernel.name for each in group.output_slices}


def _trace_grouped_experts(grouped: GroupedLinear, on_call: OnCall) -> dict[str, str]:
    """Reports the one grouped call as a call of each expert that had tokens."""
    operands = _watch_operands(grouped.kernel)
    dynamic = grouped.quantizer and grouped.quantizer.spec.dynamic
    transformed: list[Tensor] = []

    def keep_transformed(op: Any, _: object, result: Tensor) -> None:
        observe(transformed.append, local_features(result, op.result_shard))

    for op in grouped.ops:
        if isinstance(op, TransformOp | ExpertMultipliers):
            op.register_forward_hook(keep_transformed)

    def codes_of(whole: Quantized, rows: Tensor) -> Quantized:
        own = whole.of_tokens(rows)
        if dynamic:
            return own
        # A static scale has been repeated for each pair, but the expert has just one.
        zero_point = None if own.zero_point is None else own.zero_point[:1]
        return replace(own, scale=own.scale[:1], zero_point=zero_point)

    def report(x: Tensor, expert_of_pair: Tensor, output: Tensor) -> None:
        quantized = operands.pop()
        for expert, slices in enumerate(grouped.output_slices):
            pairs = (expert_of_pair == expert).nonzero()[:, 0]
            # The input, its transforms and its codes each have a row for each token or each pair.
            own_x, *stages = (v[pairs * len(v) // len(output)] for v in (x, *transformed))
            codes = quantized and codes_of(quantized, pairs * len(quantized.codes) // len(output))
            for each in slices if len(pairs) else ():
                call = LinearCall(
                    own_x,
                    grouped.shard,
                    _columns(output[pairs], each, slices[0].outputs.start),
                    each.out_indices,
                    tuple(stages),
                    codes,
                    kernels=grouped.kernel_names,
                    first_column=each.outputs.start,
                )
                on_call(each.name, call)
        transformed.clear()

    grouped.register_forward_hook(
        lambda _, args, output: observe(report, args[0], args[1].expert_of_pair, output)
    )
    return {each.name: grouped.kernel.name for slices in grouped.output_slices for each in slices}


def _after_output_quantizers(module: OutputQuantizers, on_call: OnCall) -> OnCall:
    """Holds calls back until their output quantizers have run, which follows the all-reduce."""
    pending: dict[str, LinearCall] = {}
    codes: dict[nn.Module, Tensor] = {}

    def report(output: Tensor, result: Tensor) -> None:
        for each, quantizer in module.quantizers:
            quantization = OutputQuantization(
                _columns(output, each),
                _columns(codes.pop(quantizer), each, each.outputs.start),
                _columns(result, each),
            )
            pending[each.name] = replace(pending[each.name], output_quantization=quantization)
        for name in list(pending):
            on_call(name, pending.pop(name))

    def keep_codes(quantizer: nn.Module, _: object, quantized: Quantized) -> None:
        observe(lambda copy: codes.update({quantizer: copy}), quantized.codes)

    for _, quantizer in module.quantizers:
        quantizer.register_forward_hook(keep_codes)
    module.register_forward_hook(lambda _, args, result: observe(report, args[0], result))
    return pending.__setitem__


def _after_adapters(layer: Any, adapters: Sequence[nn.Module], on_call: OnCall) -> OnCall:
    """Holds the calls of experts' layers back until their adapters have been added."""
    pending: dict[str, LinearCall] = {}

    def report(adapted: Tensor, experts: Tensor | int) -> None:
        for name in list(pending):
            own = layer.expert_map_manager.map_global_to_local(expert_of(name))
            rows = adapted if isinstance(experts, int) else adapted[experts == own]
            call = pending.pop(name)
            on_call(name, replace(call, adapted=call.columns_of(rows)))

    for module in adapters:
        module.register_forward_hook(lambda _, args, adapted: observe(report, adapted, args[3]))
    return pending.__setitem__


def trace_layer(layer: Any, on_call: OnCall) -> dict[str, str]:
    """For a linear layer or a block's experts. Returns the kernel of each logical layer."""
    if hasattr(layer, "brevitas_output"):
        on_call = _after_output_quantizers(layer.brevitas_output, on_call)
    if adapters := [m for m in layer.brevitas.modules() if isinstance(m, ExpertAdapters)]:
        on_call = _after_adapters(layer, adapters, on_call)
    kernels: dict[str, str] = {}
    for module in layer.brevitas.modules():
        if isinstance(module, GroupedLinear):
            kernels |= _trace_grouped_experts(module, on_call)
        for group in module.groups if isinstance(module, FusedLinear) else ():
            kernels |= _trace_group(group, module.shard, on_call)
    return kernels
