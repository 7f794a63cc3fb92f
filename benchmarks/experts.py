"""A block of experts as the plugin serves it, and its check. Grouped experts need no vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from brevitas_vllm.checkpoint.schema import Layer
from brevitas_vllm.numerics.bounds import (
    Distance,
    bound_from,
    compare_relative,
    layer_bound,
    transform_bound,
)
from brevitas_vllm.numerics.expert_activations import ExpertActivation
from brevitas_vllm.numerics.linear import Overrides, StoredLayer
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.plugin.forward.fused_linear import FusedLinear
from brevitas_vllm.plugin.forward.grouped_experts import group_experts
from brevitas_vllm.plugin.forward.logical_layer import LogicalLayer, OutputSlice
from brevitas_vllm.plugin.forward.tracing import trace_layer
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm.vllm_utils.observing import OBSERVER
from brevitas_vllm.vllm_utils.tracing import LinearCall

from .cases import DEVICE, DTYPE, random_weight
from .peers import outside_an_engine

_PARTS = "gate", "up", "down"


@dataclass(frozen=True)
class Sizes:
    experts: int
    top_k: int
    hidden: int
    inner: int


class Block:
    """The stored tensors of each expert's three layers, which are named as in `3.gate`."""

    def __init__(self, scheme: Scheme, sizes: Sizes) -> None:
        self._scheme, self._sizes = scheme, sizes
        self._stored = {
            f"{expert}.{part}": self._random_layer(part)
            for expert in range(sizes.experts)
            for part in _PARTS
        }

    def _random_layer(self, part: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        hidden, inner = self._sizes.hidden, self._sizes.inner
        shape = (hidden, inner) if part == "down" else (inner, hidden)
        weight = random_weight(self._scheme.weight, *shape)
        tensors = {"packed": weight.packed, "scale": weight.scale, "zero_point": weight.zero_point}
        # A rotation by a power of two stores a matrix of one element.
        one = torch.ones(1, 1, dtype=DTYPE, device=DEVICE)
        extras = {f"transform_{at}": one for at in range(len(self._scheme.transforms))}
        return {f"weight_{key}": x for key, x in tensors.items() if x is not None}, extras

    def _logical(self, expert: int, part: str) -> LogicalLayer:
        tensors, extras = self._stored[name := f"{expert}.{part}"]
        rows = len(tensors["weight_packed"])
        columns, start = self._sizes.hidden * self._sizes.inner // rows, rows * (part == "up")
        outputs = OutputSlice(name, slice(start, start + rows), torch.arange(rows))
        return LogicalLayer(Layer(name, self._scheme, rows, columns), outputs, tensors, extras)

    def served(self) -> nn.Module:
        """Grouped if the plugin would group them. Each call makes a new copy of the weights."""
        sizes = self._sizes
        shards, gather = [Shard(sizes.hidden), Shard(sizes.inner)], torch.clone
        experts = {
            at: [[self._logical(at, part) for part in parts] for parts in (_PARTS[:2], _PARTS[2:])]
            for at in range(sizes.experts)
        }
        with outside_an_engine():
            if grouped := group_experts(experts, sizes.experts, sizes.top_k, shards, gather):
                return grouped
            from brevitas_vllm.plugin.experts import SequentialExperts

            block = SequentialExperts(ExpertActivation(), False)
            for at, fused in experts.items():
                pairs = zip(fused, shards, strict=True)
                block[str(at)] = nn.ModuleList(FusedLinear(*pair, gather) for pair in pairs)
                block.local_ids[at] = at
        return block

    def _layer_distances(self, name: str, call: LinearCall) -> Iterator[tuple[str, Distance]]:
        tensors, extras = self._stored[name]
        layer = StoredLayer(self._scheme, call.input.shape[1], tensors | extras)
        transformed = [x.to(DEVICE) for x in call.transformed]
        expected = layer(call.input.to(DEVICE), Overrides(transformed))
        for spec, *pair in zip(
            self._scheme.transforms, transformed, expected.transformed, strict=True
        ):
            yield "rotation's", compare_relative(*pair, transform_bound(spec, DTYPE))
        yield from layer_bound(expected, self._scheme).compare(call.output, expected.output).items()

    def distances(
        self, calls: dict[str, LinearCall], output: Tensor, *inputs: Tensor
    ) -> Iterator[tuple[str, Distance]]:
        """Each step is judged on the block's own input to it, since a last bit can flip a code."""
        x, weights, ids = (each.cpu() for each in inputs)
        total, used = torch.zeros_like(x, dtype=torch.float64), ids.unique().tolist()
        for expert in used:
            gate, up, down = (calls[f"{expert}.{part}"] for part in _PARTS)
            tokens, slots = torch.where(ids == expert)
            yield "routed input's", compare_relative(gate.input, x[tokens], 0)
            hidden = silu(gate.output.double()) * up.output.double()
            yield "activation's", _rounded(down.input, hidden)
            total.index_add_(0, tokens, down.output.double() * weights[tokens, slots, None])
        yield "weighted sum's", _rounded(output, total)
        # The bounds of all experts' matmuls would take longer than the timing.
        for name in (f"{expert}.{part}" for expert in {used[0], used[-1]} for part in _PARTS):
            yield from self._layer_distances(name, calls[name])


def _rounded(actual: Tensor, precise: Tensor) -> Distance:
    return compare_relative(actual, precise, bound_from(precise.to(DTYPE), precise))


def traced(block: nn.Module, *inputs: Tensor) -> tuple[dict[str, LinearCall], Tensor]:
    """What each layer computed, and the block's output. The block keeps the recorder's hooks."""
    calls: dict[str, Any] = {}
    trace_layer(SimpleNamespace(brevitas=block), calls.__setitem__)
    with replaced_attributes(OBSERVER, active=True):
        return calls, block(*inputs)
