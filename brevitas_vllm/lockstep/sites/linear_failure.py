"""Cuts a failed comparison of a linear layer down to one kernel and one token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.schema import Layer, make_manifest
from ...numerics.bounds import layer_bound, transform_bound
from ...numerics.linear import Overrides
from ...numerics.tensors import Quantized
from ..failure_file import FailedOp
from ..findings import Finding
from ..references.reference import Reference
from .linear_calls import ByRank, join_inputs, ranks_sharing_an_input

# Of a larger weight, the file has only some outputs around the worst one.
_WHOLE_WEIGHTS, _KEPT_OUTPUTS = 1 << 20, 256


def codes_and_scales(quantized: Quantized, row: int) -> Tensor:
    """One token's codes, scales and zero-points, side by side."""
    parts = quantized.codes, quantized.scale, quantized.zero_point
    return torch.cat([p[[row % len(p)]].double().cpu() for p in parts if p is not None], dim=1)


def _cut(
    layer: Layer, tensors: Mapping[str, Tensor], around: int
) -> tuple[Layer, dict[str, Tensor], int]:
    """The smaller layer, its tensors, and the first of the whole layer's outputs that it has."""
    if layer.out_features * layer.in_features <= _WHOLE_WEIGHTS:
        return layer, dict(tensors), 0
    start = around - around % _KEPT_OUTPUTS
    stop, by_row = min(start + _KEPT_OUTPUTS, layer.out_features), layer.row_shapes()
    kept = {name: t[start:stop] if name in by_row else t for name, t in tensors.items()}
    return replace(layer, out_features=stop - start), kept, start


def failed_layer(
    layer: Layer, calls: ByRank, row: int, finding: Finding, reference: Reference
) -> FailedOp | None:
    """`calls` are those of the finding's step, and `row` is the worst token's index in them."""
    if finding.stage not in ("transform", "codes", "output") or finding.measure == "all-reduce":
        return None
    rank = finding.ranks[0]
    sharing = next(each for each in ranks_sharing_an_input(calls) if rank in each)
    call, (x, *transformed) = calls[rank], join_inputs(sharing)
    expected = reference.evaluator(layer.name, torch.device("cpu"))(x, Overrides(transformed))
    own = {"weight": expected.weight, **({} if expected.bias is None else {"bias": expected.bias})}
    tensors = own
    if reference.stored and reference.is_quantized(layer.name):
        tensors = dict(reference.stored(layer.name).tensors)
    settings: dict[str, Any] = {"stage": finding.stage, "step_size": len(x), "row": row}
    settings["shard"] = [call.shard.width, call.shard.rank, call.shard.ranks]
    scheme, element_bounds, worst = replace(layer.scheme, output=None), None, 0

    if finding.stage == "transform":
        index = settings["transform"] = list(map(str, scheme.transforms)).index(finding.measure)
        whole = expected.transformed[index]
        actual = call.transformed[index][[row]]
        wanted = whole[[row]][:, call.shard.resized(whole.shape[1]).columns]
        bound = transform_bound(scheme.transforms[index], x.dtype)
    else:
        # The op begins after the transforms, where a last bit could otherwise flip a code.
        x, scheme = [x, *transformed][-1], replace(scheme, transforms=())
        tensors = {name: t for name, t in tensors.items() if not name.startswith("transform")}
    if finding.stage == "codes":
        if not (call.quantized and expected.quantized):
            return None
        actual, bound = codes_and_scales(call.quantized, row), 0.0
        wanted = codes_and_scales(expected.quantized.take(call.quantized.shard), row)
    if finding.stage == "output":
        outputs = call.out_indices.long()
        actual = torch.stack([calls[each].output[[row]].double() for each in finding.ranks]).sum(0)
        if call.bias_deferred and expected.bias is not None:
            actual = actual + expected.bias[outputs]
        wanted = expected.output[[row]][:, outputs]
        worst = int(outputs[(actual - wanted).abs().nan_to_num(torch.inf).argmax()])

    layer, tensors, start = _cut(
        replace(layer, scheme=scheme, in_features=x.shape[1]), tensors, worst
    )
    if finding.stage == "output":
        kept = (outputs >= start) & (outputs < start + layer.out_features)
        branch = expected.low_rank and replace(expected.low_rank, x=expected.low_rank.x[[row]])
        one_token = replace(
            expected, x=expected.x[[row]], output=expected.output[[row]], low_rank=branch
        )
        bounds = layer_bound(one_token, scheme, len(sharing), all_reduced=call.all_reduced)
        actual, wanted, outputs = actual[:, kept], wanted[:, kept], outputs[kept]
        element_bounds = bounds.worst_case[:, outputs]
        bound = bounds.compare(actual, expected.output[[row]], outputs)["rms"].bound
        tensors["out_indices"] = outputs - start
    # Unless a scale depends on the batch, `replay` fills the step with copies of the one token.
    tensors["x"] = x if scheme.input and scheme.input.depends_on_batch else x[[row]]
    named = replace(layer, name="layer")
    settings["manifest"] = make_manifest([named], str(x.dtype).removeprefix("torch.")).to_json()
    return FailedOp("linear", settings, tensors, actual, wanted, bound, element_bounds)
