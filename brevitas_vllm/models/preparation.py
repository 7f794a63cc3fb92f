"""`brevitas_vllm.prepare`: makes plain `nn.Linear` layers, the only class that Brevitas sees."""

from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, normalize
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from ..errors import RefusedError
from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative
from .offloading import Offloaded, offload

Model = TypeVar("Model", bound=nn.Module)

# The attributes that transformers sets on experts that compute `down(act(gate(x)) * up(x))`.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def _linear(weight: Tensor, bias: nn.Parameter | None = None) -> nn.Linear:
    """Shares the memory of `weight`, and stays tied if that is a parameter."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight.detach(), weight.requires_grad)
    layer.register_parameter("bias", bias)
    return layer


class Expert(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor, act_fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(_linear, gate_up.chunk(2))
        self.down_proj, self.act_fn = _linear(down), act_fn
        # We keep this flag because Brevitas marks every scale as calibrated, even without data.
        self.was_calibrated = False

    def forward(self, x: Tensor) -> Tensor:
        self.was_calibrated = self.was_calibrated or any(
            module.training and hasattr(module, "collect_stats_steps") for module in self.modules()
        )
        output: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return output


class Experts(nn.ModuleList):
    """Each expert sees only its own tokens, in their order, and is not called without any."""

    @property
    def num_experts(self) -> int:
        return len(self)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            # Brevitas' algorithms take the first dimension for the batch, so add one of size 1.
            output = self[expert](x[None, tokens])[0] * weights[tokens, slots, None]
            total = total.index_add(0, tokens, output.to(total.dtype))
        return total


class Router(nn.Module):
    """A router's linear layer, of a class that Brevitas leaves in float."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def expert_blocks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that route tokens to their `experts`, fused or not."""
    for name, module in model.named_modules():
        experts: Any = getattr(module, "experts", None)
        # Experts take three arguments: the tokens, their chosen experts and the routing weights.
        if hasattr(experts, "num_experts") and len(signature(experts.forward).parameters) == 3:
            yield name, module


def router_names(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the paths of all modules that are part of a router."""
    return tuple(f"{name}.{own}." for name, _ in expert_blocks(model) for own in ("gate", "router"))


def as_stored(module: Any) -> nn.Module | None:
    """Plain layers for fused experts or a normalizing head, as a checkpoint stores them."""
    plain = all(getattr(module, key, None) == value for key, value in _PLAIN_EXPERTS.items())
    if plain and type(module)._apply_gate is _default_apply_gate:
        pairs = zip(module.gate_up_proj, module.down_proj, strict=True)
        return Experts(Expert(*pair, module.act_fn) for pair in pairs)
    if type(module).__name__ == "NormHead":  # Baichuan 2's
        return _linear(normalize(module.weight))
    return None


@torch.no_grad()
def _is_merely_linear(module: nn.Module) -> bool:
    """Tries a subclass of `nn.Linear` on random values, because it may compute anything."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if next(module.children(), None) is not None or tensors.keys() - {"weight", "bias"}:
        return False
    random = torch.Generator().manual_seed(0)
    shapes = {"x": (2, tensors["weight"].shape[1]), **{k: t.shape for k, t in tensors.items()}}
    values = {key: torch.randn(shape, generator=random).double() for key, shape in shapes.items()}
    x = values.pop("x")
    output, expected = functional_call(module, values, x), linear(x, **values)
    same_shape = isinstance(output, Tensor) and output.shape == expected.shape
    return same_shape and compare_relative(output, expected, SAME_IN_FLOAT64).ok


def as_plain_linear(module: nn.Module) -> nn.Linear | None:
    """An `nn.Linear` that computes the same from the same memory, if the module is linear."""
    if type(module) is nn.Linear:
        return module
    if type(module) is Conv1D:
        return _linear(module.weight.T, module.bias)
    if isinstance(module, nn.Linear) and _is_merely_linear(module):
        return _linear(module.weight, module.bias)
    return None


def replace_modules(model: Model, replacement: Callable[[Any], nn.Module | None]) -> Model:
    # This goes by name, so that each old module is freed as soon as it is replaced.
    for name in [name for name, _ in model.named_modules()][:0:-1]:
        module = model.get_submodule(name)
        if (new := replacement(module)) is not None:
            model.set_submodule(name, new.train(module.training))
    return model


def _with_own_memory(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        if parameter.untyped_storage().nbytes() > parameter.nbytes or not parameter.is_contiguous():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return module


def _replaced(
    module: nn.Module, replacement: Callable[[Any], nn.Module | None], offloaded: Offloaded
) -> nn.Module | None:
    """The replacement of an offloaded module is offloaded too."""
    resident = offloaded.resident(module)
    if (new := replacement(resident)) is None or resident is module:
        return new if new is None else _with_own_memory(new)
    if any(map(offloaded.is_offloaded_by_a_parent, module.parameters())):
        raise RefusedError(
            f"{type(module).__name__} is offloaded with a larger module, whose hook would not "
            "find new layers. Call `prepare` before offloading the model."
        )
    for layer in new.modules():
        if next(layer.parameters(recurse=False), None) is not None:
            offload(layer, offloaded.device_of(next(module.parameters())))
    return new


def prepare(model: Model) -> Model:
    """Turn fused experts, `Conv1D` and subclasses of `nn.Linear` into plain `nn.Linear` layers.

    Call it before quantizing. It changes the model in place and returns it; the outputs stay the
    same, up to rounding. Routers, which must stay in float, are hidden from Brevitas.
    """

    def plain(module: nn.Module) -> nn.Module | None:
        if isinstance(module, nn.Linear | Conv1D) and type(module) is not nn.Linear:
            return _replaced(module, lambda m: as_plain_linear(m) or as_stored(m), offloaded)
        return None if as_stored(module) is None else _replaced(module, as_stored, offloaded)

    offloaded = Offloaded(model)
    replace_modules(model, plain)
    routers, offloaded = router_names(model), Offloaded(model)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and f"{name}.".startswith(routers):
            router: Any = _replaced(module, Router, offloaded)
            model.set_submodule(name, router.train(module.training))
    return model
