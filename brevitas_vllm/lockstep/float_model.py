"""A reference's float parts, run on their own."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..errors import RefusedError
from ..models.architectures import head_of
from ..models.names import block_of
from ..models.preparation import expert_blocks, replace_modules
from .recording import Route
from .reference import Reference, Site
from .requests import Request

# Given a layer's name and input, its output.
Answer = Callable[[str, Tensor], Tensor]
# Given a block's number and the model's own choice of experts, the choice to go on with.
Reroute = Callable[[int, Route], Route]
_TILE = 1 << 20


class _StandIn(nn.Module):
    """Takes a quantized layer's place, and leaves the answer to a function."""

    def __init__(self, site: Site, answer: Answer) -> None:
        super().__init__()
        self._site, self._answer = site, answer

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x[..., None]  # an embedding's token ids
        output = self._answer(self._site.layer, x.reshape(-1, x.shape[-1]))
        if self._site.rows is not None:
            output = output[:, self._site.rows]
        return output.to(x.device, copy=True).view(*x.shape[:-1], -1)


def _linear_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float64. With a new buffer for each tile, the allocator would keep them all."""
    height, x = _TILE // weight.shape[1] + 1, x.double()
    sums, tile = x.new_empty(*x.shape[:-1], len(weight)), x.new_empty(weight[:height].shape)
    for own, rows in zip(sums.split(height, -1), weight.split(height), strict=True):
        own.copy_(linear(x, tile[: len(rows)].copy_(rows)))
    return sums if bias is None else sums + bias


class _StayInFloat64(TorchFunctionMode):
    """transformers casts to float32 inside norms and softmax, meaning to gain precision."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        # The embedding and the head are too large to hold in float64.
        if func is embedding:
            return func(*args, **(kwargs or {})).double()
        if func is linear and args[1].dtype != torch.float64:
            return _linear_by_tiles(*args, **(kwargs or {}))
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _run_anywhere(module: Any) -> None:
    """Undo what ties a module to a GPU or to 16 bits."""
    if "_hf_hook" in vars(module):  # accelerate's, which moves the inputs
        vars(module).pop("forward", None)
    if isinstance(module, PreTrainedModel):
        module.config._experts_implementation = "eager"
        if module.config._attn_implementation != "sdpa":
            module.config._attn_implementation = "eager"


class _RoutedError(Exception):
    """Leaves a block as soon as it has chosen its experts."""


class FloatModel:
    """A reference's float parts on the CPU, with functions in the quantized layers' place.

    The reference itself is not touched, and shares its tensors where they need no conversion.
    """

    def __init__(self, reference: Reference, *, float64: bool = False) -> None:
        self._float64, self._layers = float64, reference.layers
        model, in_vllm = reference.model, reference.architecture.in_vllm
        substitutes: dict[int, Any] = {
            id(model.get_submodule(name)): _StandIn(site, lambda name, x: self._answer(name, x))
            for name, site in reference.sites.items()
        }
        head = head_of(model)
        inside = tuple(f"{name}." for name in reference.sites)
        ends = (m for m in model.modules() if isinstance(m, nn.Embedding) or m is head)
        narrow = {id(getattr(module, "weight", None)) for module in ends}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not name.startswith(inside):
                widens = float64 and tensor.is_floating_point() and id(tensor) not in narrow
                dtype = torch.float64 if widens else None
                moved = reference.buffers.get(name, tensor).detach().to("cpu", dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                substitutes[id(tensor)] = nn.Parameter(moved, False) if is_parameter else moved
        self._model: Any = copy.deepcopy(model, substitutes).eval()
        replace_modules(self._model, lambda m: in_vllm.get(type(m).__name__, lambda: None)())
        for module in self._model.modules():
            _run_anywhere(module)
        self.expert_blocks = {block_of(name): block for name, block in expert_blocks(self._model)}
        for number, block in self.expert_blocks.items():
            block.experts.register_forward_pre_hook(partial(self._before_experts, number))

    def _before_experts(self, number: int, _: nn.Module, args: tuple[Tensor, ...]) -> Any:
        x, experts, weights = args
        route = self._reroute(number, Route(x, experts, weights))
        return x, route.experts.to(experts.dtype), route.weights.to(weights.dtype)

    @contextlib.contextmanager
    def _running(self, answer: Answer, reroute: Reroute) -> Iterator[None]:
        self._answer, self._reroute = answer, reroute
        try:
            with torch.no_grad(), _StayInFloat64() if self._float64 else contextlib.nullcontext():
                yield
        except (AttributeError, RuntimeError, TypeError) as error:
            raise RefusedError(
                f"A {type(self._model).__name__} cannot be compared layer by layer, so nothing can "
                f"be proven about it ({error}). Leave in float any layer that the model does not "
                "simply call."
            ) from error

    def logits(self, request: Request, answer: Answer, reroute: Reroute) -> Tensor:
        with self._running(answer, reroute):
            output = self._model(**request.model_inputs(), use_cache=False)
        logits: Tensor = output.logits[0]
        return logits

    def route(self, number: int, x: Tensor) -> Route:
        """The experts that one block chooses for these inputs."""
        routes = []

        def stop(_: int, route: Route) -> Route:
            routes.append(route)
            raise _RoutedError

        def zeros(name: str, x: Tensor) -> Tensor:
            return x.new_zeros(len(x), self._layers[name].out_features)

        with self._running(zeros, stop), contextlib.suppress(_RoutedError):
            self.expert_blocks[number](x[None])
        return routes[0]
