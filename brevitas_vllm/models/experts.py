"""Routed experts as plain `nn.Linear` layers, made from transformers' fused 3D tensors."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

# Llama 4's block scales each token by its routing weight, and gives every token to every expert.
_DENSE_BLOCK = "Llama4TextMoe"


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Shares the memory of both tensors, and stays tied to one that is a parameter."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor.detach(), tensor.requires_grad)
        setattr(layer, name, tensor)
    return layer


@dataclass(frozen=True)
class FusedLayout:
    """How transformers holds a block's experts. The fields are attributes that it sets on them."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    is_concatenated: bool = True  # Otherwise the outputs of gate and up alternate.

    @property
    def tensor_names(self) -> set[str]:
        weights = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
        return {*weights, *(f"{name}_bias" for name in weights if self.has_bias)}

    def split(self, gate_up: Tensor) -> tuple[Tensor, ...]:
        return gate_up.chunk(2) if self.is_concatenated else (gate_up[::2], gate_up[1::2])

    def join(self, gate: Tensor, up: Tensor, dim: int) -> Tensor:
        """`dim` counts from the end."""
        return torch.stack([gate, up], dim - self.is_concatenated).flatten(dim - 1, dim)

    def layers(self, fused: nn.Module, expert: int) -> dict[str, nn.Linear]:
        def tensors(name: str) -> list[Tensor]:
            weight = getattr(fused, name)[expert]
            biases = [getattr(fused, f"{name}_bias")[expert]] if self.has_bias else []
            return [weight.T if self.is_transposed else weight, *biases]

        if self.has_gate:
            gate, up = zip(*map(self.split, tensors("gate_up_proj")), strict=True)
            first = {"gate_proj": linear_from(*gate), "up_proj": linear_from(*up)}
        else:
            first = {"up_proj": linear_from(*tensors("up_proj"))}
        return first | {"down_proj": linear_from(*tensors("down_proj"))}


class Expert(nn.Module):
    gate_proj: nn.Module  # only with `layout.has_gate`
    up_proj: nn.Module
    down_proj: nn.Module

    def __init__(
        self, layers: dict[str, nn.Linear], layout: FusedLayout, act_fn: Any, apply_gate: Any
    ) -> None:
        """`apply_gate` is the model's own function of gate and up, if it is not the usual one."""
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.layout, self.act_fn, self.apply_gate = layout, act_fn, apply_gate
        # We keep this flag because Brevitas marks every scale as calibrated, even without data.
        self.was_calibrated = False

    def activate(self, first: Tensor, up: Tensor | None = None) -> Any:
        """`first` is the gate's output, or without a gate, that of `up_proj`."""
        if up is None:
            return self.act_fn(first)
        if self.apply_gate:
            return self.apply_gate(self.layout.join(first, up, -1))
        return self.act_fn(first) * up

    def forward(self, x: Tensor) -> Tensor:
        self.was_calibrated = self.was_calibrated or any(
            module.training and hasattr(module, "collect_stats_steps") for module in self.modules()
        )
        inner = [self.gate_proj(x), self.up_proj(x)] if self.layout.has_gate else [self.up_proj(x)]
        output: Tensor = self.down_proj(self.activate(*inner))
        return output


class Experts(nn.ModuleList):
    """Each expert sees only its own tokens, in their order, and is not called without any."""

    weights_inputs = False  # whether the routing weight multiplies the input, and not the output

    @property
    def num_experts(self) -> int:
        return len(self)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            own, weight = x[tokens], weights[tokens, slots, None]
            own = (own * weight).to(x.dtype) if self.weights_inputs else own
            # Brevitas' algorithms take the first dimension for the batch, so add one of size 1.
            output = self[expert](own[None])[0]
            output = output if self.weights_inputs else output * weight
            total = total.index_add(0, tokens, output.to(total.dtype))
        return total


class SparseBlock(nn.Module):
    """Takes the place of Llama 4's block, and gives an expert only the tokens that chose it."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.experts = _unfused(block.experts, FusedLayout(is_transposed=True))
        self.experts.weights_inputs = True
        self.router, self.shared_expert = block.router, block.shared_expert

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(0, -2)
        scores, logits = self.router(x)
        chosen = logits.topk(self.router.top_k).indices
        return self.shared_expert(x) + self.experts(x, chosen, scores.gather(1, chosen)), logits


def _own_gate(fused: Any) -> Callable[[Tensor], Tensor] | None:
    """The module's `_apply_gate`, on a copy of the module that holds no weights."""
    method = getattr(type(fused), "_apply_gate", None)
    if method is None or method.__name__ == "_default_apply_gate":
        return None
    weightless = copy.copy(fused)
    weightless._parameters = {}
    return partial(method, weightless)


def _unfused(fused: Any, layout: FusedLayout) -> Experts:
    activation = getattr(fused, "act_fn", None), _own_gate(fused)
    experts = range(len(fused.down_proj))
    return Experts(Expert(layout.layers(fused, at), layout, *activation) for at in experts)


def fused_layout(module: nn.Module) -> FusedLayout | None:
    """None unless the module is experts, with no parameter but their weights and biases."""
    fields = {name: getattr(module, name, None) for name in FusedLayout.__dataclass_fields__}
    if None in fields.values():
        return None
    layout = FusedLayout(**fields)  # type: ignore[arg-type]
    return (
        layout if {name for name, _ in module.named_parameters()} == layout.tensor_names else None
    )


def as_sparse_block(module: nn.Module) -> SparseBlock | None:
    return SparseBlock(module) if type(module).__name__ == _DENSE_BLOCK else None


def as_separate_experts(module: nn.Module) -> nn.Module | None:
    layout = fused_layout(module)
    return _unfused(module, layout) if layout else as_sparse_block(module)


def fused_again(experts: Any, read: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that float `Experts` with a gate and biases were made from, by their names."""
    layout: FusedLayout = experts[0].layout
    for kind, suffix, dim in ("weight", "", -2), ("bias", "_bias", -1):
        gate, up, down = (
            torch.stack([read(each.get_parameter(f"{part}_proj.{kind}")) for each in experts])
            for part in ("gate", "up", "down")
        )
        for name, tensor in ("gate_up_proj", layout.join(gate, up, dim)), ("down_proj", down):
            yield name + suffix, tensor.mT if layout.is_transposed and not suffix else tensor


def expert_blocks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that route tokens to their `experts`, fused or not."""
    for name, module in model.named_modules():
        experts: Any = getattr(module, "experts", None)
        # Experts take three arguments: the tokens, their chosen experts and the routing weights.
        is_sparse = hasattr(experts, "num_experts") and (
            len(signature(experts.forward).parameters) == 3
        )
        if is_sparse or type(module).__name__ == _DENSE_BLOCK:
            yield name, module


_ROUTERS = "gate", "router"


def routers_of(block: Any) -> list[nn.Module]:
    children = dict(block.named_children())
    return [children[name] for name in _ROUTERS if name in children]


def separate_router(path: str, block: Any, *, carries_state: bool) -> nn.Module | None:
    """The block's router, if it may have another input than the experts.

    That is so where a decoder block routes between its other layers, as gemma4's does, where the
    experts work on a projection of the hidden state, and where the router carries a state.
    """
    children = block.named_children()
    projects = any("latent" in k and type(v) is not nn.Identity for k, v in children)
    stands_apart = projects or path[-1].isdigit() or carries_state
    return next(iter(routers_of(block)), None) if stands_apart else None


def router_names(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the paths of all modules that are part of a router."""
    return tuple(f"{name}.{own}." for name, _ in expert_blocks(model) for own in _ROUTERS)
