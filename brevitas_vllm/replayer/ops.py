"""Builds each kind of saved op from vLLM's classes or from our kernels, and runs it.

The saved token is repeated to the size of its step, since an op may choose its path by that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group, tensor_model_parallel_all_gather
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from ..checkpoint.schema import parse_manifest
from ..errors import RefusedError
from ..lockstep.failure_file import FailedOp
from ..lockstep.ops import ROTARY
from ..lockstep.sites.linear_failure import codes_and_scales
from ..numerics.cublas import sum_in_float32
from ..numerics.sharding import Shard
from ..numerics.specs import Scheme
from ..plugin.forward.fused_linear import FusedLinear
from ..plugin.forward.logical_layer import LogicalLayer, OutputSlice
from ..plugin.forward.tracing import trace_layer
from ..vllm_utils.tracing import LinearCall


def _batch(op: FailedOp, name: str, device: torch.device) -> Tensor:
    x = op.inputs[name]
    return x.expand(op.settings["step_size"], *x.shape[1:]).to(device).clone()


def _inputs(op: FailedOp, device: torch.device) -> list[Tensor]:
    return [_batch(op, name, device) for name in sorted(filter(str.isdecimal, op.inputs), key=int)]


def _saved_row(op: FailedOp, result: Any) -> Tensor:
    """A file with no `output` has a rotary embedding's queries and keys side by side."""
    outputs = [
        x.flatten(1) for x in (result if isinstance(result, tuple) else [result]) if x is not None
    ]
    is_whole = op.op == ROTARY.name and "output" not in op.settings
    output = torch.cat(outputs, 1) if is_whole else outputs[op.settings.get("output", 0)]
    return output[[op.settings["row"]]] if "row" in op.settings else output


def _module_class(op: FailedOp, *owners: Any) -> Any:
    """The name comes from a file, so only a module class of these namespaces is ever built."""
    for owner in owners:
        found = getattr(owner, op.settings["class"], None)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
    raise RefusedError(f"Cannot build the {op.op} {op.settings['class']!r} without its model.")


def _norm(op: FailedOp, device: torch.device, dtype: torch.dtype) -> Tensor:
    epsilon = op.settings.get("variance_epsilon", op.settings.get("eps"))
    norm = _module_class(
        op, nn.modules.normalization if "eps" in op.settings else layernorm, layernorm
    )
    module = norm(len(op.inputs["weight"]), eps=epsilon)
    module.load_state_dict({k: v for k, v in op.inputs.items() if not k.isdecimal()}, strict=False)
    # A norm of each head has all of a token's heads in one row.
    inputs = (x.view(len(x), -1, len(op.inputs["weight"])).squeeze(1) for x in _inputs(op, device))
    return _saved_row(op, module.to(device, dtype)(*inputs))


def _activation(op: FailedOp, device: torch.device, dtype: torch.dtype) -> Tensor:
    arguments = {key: value for key, value in op.settings.items() if key == "approximate"}
    module = _module_class(op, activation, nn.modules.activation)(**arguments)
    return _saved_row(op, module(*_inputs(op, device)))


def _rotary(op: FailedOp, device: torch.device, dtype: torch.dtype) -> Tensor:
    settings, (positions, *heads) = op.settings, _inputs(op, device)
    parameters = dict(settings["rope_parameters"])
    # vLLM's DeepSeek models rename the type in this way, to get their own class.
    if settings["class"].startswith("Deepseek"):
        parameters["rope_type"] = "deepseek_yarn"
    sizes = settings["head_size"], settings["max_position"]
    module = get_rope(*sizes, settings["is_neox_style"], parameters, dtype)
    return _saved_row(op, module.to(device)(positions[:, 0], *heads))


def _all_reduce(op: FailedOp, device: torch.device, dtype: torch.dtype) -> Tensor:
    group = get_tp_group()
    return _saved_row(op, group.all_reduce(_batch(op, str(group.rank_in_group), device)))


def _linear(op: FailedOp, device: torch.device, dtype: torch.dtype) -> Tensor:
    layer = parse_manifest(op.settings["manifest"]).layer("layer")
    tensors = {name: tensor.to(device) for name, tensor in op.inputs.items()}
    x, row, outputs = _batch(op, "x", device), op.settings["row"], layer.out_features
    sum_in_float32()
    if layer.scheme == Scheme() and layer.bias != "added":
        module: Any = ReplicatedLinear(x.shape[1], outputs, bool(layer.bias), params_dtype=dtype)
        module.to(device).load_state_dict(tensors, strict=False)
        module.quant_method.process_weights_after_loading(module)
        output: Tensor = module(x)[0][[row]]
        return output[:, tensors["out_indices"]]

    logical = LogicalLayer(
        layer,
        OutputSlice(layer.name, slice(0, outputs), torch.arange(outputs)),
        {name: tensors[name] for name in layer.row_widths()},
        {name: tensors[name] for name in layer.extra_shapes()},
    )
    fused = FusedLinear([logical], Shard(layer.in_features), tensor_model_parallel_all_gather)
    calls: list[LinearCall] = []
    trace_layer(nn.ModuleDict({"brevitas": fused}), lambda _, call: calls.append(call))
    fused(x, tensors.get("bias"))
    (call,), shard = calls, Shard(*op.settings["shard"])
    if op.settings["stage"] == "transform":
        whole: Tensor = call.transformed[op.settings["transform"]]
        return whole[row : row + 1, shard.resized(whole.shape[1]).columns]
    if op.settings["stage"] == "codes":
        assert call.quantized
        return codes_and_scales(call.quantized.take(shard.resized(layer.in_features)), row)
    return call.output[[row]][:, op.inputs["out_indices"]]


OPS: dict[str, Callable[[FailedOp, torch.device, torch.dtype], Tensor]] = {
    "linear": _linear,
    "norm": _norm,
    "activation": _activation,
    "rotary embedding": _rotary,
    "all-reduce": _all_reduce,
}
