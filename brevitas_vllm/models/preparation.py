"""`brevitas_vllm.prepare`: makes plain `nn.Linear` layers, the only class that Brevitas sees."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, normalize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import RefusedError
from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative
from .attention import give_eager_attention_its_mask
from .departures import follow
from .experts import as_separate_experts, linear_from, router_names
from .offloading import Offloaded, offload

Model = TypeVar("Model", bound=nn.Module)


class Router(nn.Module):
    """A router's linear layer, of a class that Brevitas leaves in float."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def as_stored(module: Any) -> nn.Module | None:
    """Plain layers for fused experts or a normalizing head, as a checkpoint stores them."""
    if type(module).__name__ == "NormHead":  # Baichuan 2's
        return linear_from(normalize(module.weight))
    return as_separate_experts(module)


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
        return linear_from(module.weight.T, module.bias)
    if isinstance(module, nn.Linear) and _is_merely_linear(module):
        return linear_from(module.weight, module.bias)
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
    same, up to rounding. Routers, which must stay in float, are hidden from Brevitas. Brevitas'
    `eager` attention, which transformers would give no mask, gets the model's. For the few types
    that vLLM computes otherwise than transformers, the model changes to vLLM's.
    """
    give_eager_attention_its_mask()
    if isinstance(model, PreTrainedModel):
        follow(model)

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
