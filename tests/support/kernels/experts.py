"""A rank's experts whose layers Brevitas has quantized one by one, and a check of their calls."""

from types import SimpleNamespace

import torch
from torch import nn

from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.numerics.bounds import compare_relative, output_bound, transform_bound
from brevitas_vllm.numerics.linear import Overrides
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation
from brevitas_vllm.numerics.tensors import count_differences
from brevitas_vllm.plugin.forward.grouped_experts import group_experts
from brevitas_vllm.plugin.forward.logical_layer import LogicalLayer, OutputSlice
from brevitas_vllm_fixtures.building import apply_row, calibrate

PARTS = "gate", "up", "down"


class Experts:
    """This rank has the experts 1 and 2 of 4. No two layers share a weight, a scale or a factor."""

    def __init__(self, row, width=32, dtype=torch.bfloat16, seed=0):
        self.width, self.dtype, self.layers, self.calls = width, dtype, {}, {}
        for index, name in enumerate(f"{expert}.{part}" for expert in (1, 2) for part in PARTS):
            module = apply_row(nn.Linear(width, width, bias=False, dtype=dtype), row, seed + index)
            calibrate(module, [module] * row.is_static, torch.randn(1, 4, width).to(dtype))
            self.layers[name] = export_layer(name, QuantModule(module, width), dtype)

    def _logical(self, name, device):
        layer, stored = self.layers[name]
        rows, extras = (
            {key: stored.tensors[key].to(device) for key in keys}
            for keys in (layer.row_widths(), layer.extra_shapes())
        )
        start = self.width * name.endswith("up")
        own = OutputSlice(name, slice(start, start + self.width), torch.arange(self.width))
        return LogicalLayer(layer, own, rows, extras)

    def grouped(self, device):
        own = {}
        for expert in 1, 2:
            gate, up, down = (self._logical(f"{expert}.{part}", device) for part in PARTS)
            own[expert] = [gate, up], [down]
        return group_experts(own, 4, 2, [Shard(self.width)] * 2, None)

    def trace(self, grouped):
        from brevitas_vllm.plugin.forward.tracing import trace_layer

        trace_layer(SimpleNamespace(brevitas=grouped), self.calls.__setitem__)

    def inputs(self, ids):
        x = torch.randn(len(ids), self.width).to(self.dtype)
        return x, torch.rand(len(ids), 2), torch.tensor(ids, dtype=torch.int32)

    def _check_call(self, name, x):
        call, (layer, stored) = self.calls.pop(name), self.layers[name]
        expected = stored(x, Overrides(call.transformed))
        assert torch.equal(call.input, x)
        stages = layer.scheme.transforms, call.transformed, expected.transformed
        for spec, actual, own in zip(*stages, strict=True):
            if isinstance(spec, Rotation):
                assert compare_relative(actual, own, transform_bound(spec, x.dtype)).ok
            else:
                assert torch.equal(actual, own)
        assert not any(count_differences(call.quantized, expected.quantized).values())
        bound = output_bound(expected.x, expected.weight, expected.bias, layer.scheme)
        assert all(each.ok for each in bound.compare(call.output, expected.output).values())
        return call.output

    def check(self, x, weights, ids, output):
        """Each layer's recorded call against Brevitas' values, and the block's output."""
        total = torch.zeros_like(x, dtype=torch.float64)
        for expert in {1, 2} & set(ids.flatten().tolist()):
            tokens, choices = torch.where(ids == expert)
            gate, up = (self._check_call(f"{expert}.{part}", x[tokens]) for part in PARTS[:2])
            hidden = self.calls[f"{expert}.down"].input
            torch.testing.assert_close(hidden, nn.functional.silu(gate) * up)
            down = self._check_call(f"{expert}.down", hidden)
            total.index_add_(0, tokens, down.double() * weights[tokens, choices, None])
        assert self.calls == {}
        torch.testing.assert_close(output, total.to(x.dtype))
