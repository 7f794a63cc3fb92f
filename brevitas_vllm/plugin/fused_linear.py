"""An engine layer at run time: each member with its own transforms, quantizer and scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..kernels.base import values_of
from ..kernels.choice import choose_kernel
from ..numerics.activations import Gather
from ..numerics.linear import packed_weight
from ..numerics.sharding import Shard
from ..numerics.tensors import Quantized
from .activation_ops import ActivationOp, QuantizeOp, input_steps, own_columns
from .shard_loader import LogicalLayer


class FloatWeight(nn.Module):
    """Stands where a kernel would, for a member whose weight is not quantized."""

    name = "float"
    takes_codes = False
    values: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", weight, persistent=False)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        return linear(values_of(x), self.values, bias)


class KernelGroup(nn.Module):
    """Neighbouring members that one kernel call serves."""

    added_bias: Tensor | None
    low_rank_down: Tensor | None
    low_rank_up: Tensor

    def __init__(
        self, members: Sequence[LogicalLayer], steps: Sequence[ActivationOp], shard: Shard
    ) -> None:
        super().__init__()
        first = members[0]
        self.scheme, self.shard = first.layer.scheme, shard.resized(first.layer.padded_in_features)
        self.outputs = slice(first.place.outputs.start, members[-1].place.outputs.stop)
        self.places = [member.place for member in members]
        self.steps = nn.ModuleList(steps)
        tensors = {key: torch.cat([m.tensors[key] for m in members]) for key in first.tensors}
        tensors |= first.sliced_extras(self.shard, tensors)
        if spec := self.scheme.weight:
            self.kernel: Any = choose_kernel(
                packed_weight(spec, tensors, self.shard), self.scheme.input
            )
        else:
            self.kernel = FloatWeight(tensors["weight"])
        if steps and isinstance(steps[-1], QuantizeOp):
            steps[-1].kernel.with_values |= not self.kernel.takes_codes
        # The ranks' partial sums are added up, so only one of them may have the bias.
        added = tensors.get("added_bias") if shard.rank == 0 else None
        self.register_buffer("added_bias", None if added is None else added[:, 0], False)
        for name in ("low_rank_down", "low_rank_up"):
            self.register_buffer(name, tensors.get(name), persistent=False)

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """Of any rotations, the quantizer and the product."""
        kernels = (getattr(module, "kernel", None) for module in (*self.steps, self))
        return tuple(kernel.name for kernel in kernels if kernel is not None)

    def forward(self, x: Tensor, results: dict[nn.Module, Any], bias: Tensor | None) -> Tensor:
        """`results` holds what steps shared with earlier parts have computed."""
        operand: Tensor | Quantized = x
        for step in self.steps:
            if step not in results:
                results[step] = step(x)
            operand = results[step]
            x = operand if isinstance(operand, Tensor) else x
        x = own_columns(x, self.shard)
        bias = self.added_bias if bias is None else bias[self.outputs]
        output: Tensor = self.kernel(operand if isinstance(operand, Quantized) else x, bias)
        if self.low_rank_down is not None:
            output = output + linear(linear(x, self.low_rank_down), self.low_rank_up)
        return output


def _can_merge(a: LogicalLayer, b: LogicalLayer) -> bool:
    own_extras = {"low_rank_down", "weight_scale"} & a.extras.keys()
    return (a.layer.scheme, a.layer.bias) == (b.layer.scheme, b.layer.bias) and not own_extras


class FusedLinear(nn.Module):
    def __init__(self, members: Sequence[LogicalLayer], shard: Shard, gather: Gather) -> None:
        super().__init__()
        self.shard = shard
        runs: list[tuple[list[LogicalLayer], list[ActivationOp]]] = []
        for member in members:
            steps = input_steps(member, shard, gather)
            earlier = runs[-1][1] if runs else []
            for index, (new, old) in enumerate(zip(steps, earlier, strict=False)):
                if not new.equals(old):
                    break
                steps[index] = old
            if runs and steps == earlier and _can_merge(runs[-1][0][-1], member):
                runs[-1][0].append(member)
            else:
                runs.append(([member], steps))
        self.parts = [KernelGroup(run, steps, shard) for run, steps in runs]
        self._registered = nn.ModuleList(self.parts)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, this rank's columns] to [tokens, this rank's outputs]."""
        results: dict[nn.Module, Any] = {}
        outputs: list[Tensor] = [part(x, results, bias) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
