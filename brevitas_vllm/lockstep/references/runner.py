"""A copy of the reference that computes only the ops between the compared layers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...checkpoint.rebuild import LayerRef
from ...errors import WeightReadError
from ...methods.activations import fake_fp8
from ...models.architectures import architecture_of, head_of
from ...models.attention import attention_modules
from ...models.departures import follow, recorded_in
from ...models.experts import Experts, as_sparse_block, expert_blocks, fused_layout, separate_router
from ...models.names import block_of
from ...models.offloading import copy_without_hooks
from ...models.preparation import replace_modules
from ...refusals import REFUSALS
from ...utils.patching import replaced_attributes
from .attention import install_placeholders
from .precise import PreciseMode, outside_precise_mode
from .reference import Reference

# Given a layer's name and its input, the output that the model goes on with.
LayerOutput = Callable[[str, Tensor], Tensor]


class _Placeholder(nn.Module):
    """Takes the place of a compared layer, and asks a function for its output."""

    def __init__(self, ref: LayerRef, output: LayerOutput, attribute: Callable[[str], Any]) -> None:
        super().__init__()
        self._ref, self._output, self._attribute = ref, output, attribute

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self._attribute(name)

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x[..., None]  # An embedding takes one id for each row.
        output = self._output(self._ref.name, x.reshape(-1, x.shape[-1]))
        if self._ref.out_indices is not None:
            output = output[:, self._ref.out_indices]
        return output.to(x.device, copy=True).view(*x.shape[:-1], -1)


def _make_portable(module: Any) -> None:
    """Undo what ties a module to a GPU or to 16 bits."""
    if isinstance(module, PreTrainedModel):
        module.config._experts_implementation = "eager"
        if module.config._attn_implementation != "sdpa":
            module.config._attn_implementation = "eager"


def _large_weights(model: nn.Module) -> Iterator[Any]:
    """Those that would take too much memory if widened, and that `PreciseMode` widens on use."""
    head = head_of(model)
    for module in model.modules():
        if isinstance(module, nn.Embedding) or module is head:
            yield getattr(module, "weight", None)
    for _, block in expert_blocks(model):
        # transformers multiplies by a transposed weight with `@`, which is not widened.
        layout = fused_layout(block.experts)
        is_separate = isinstance(block.experts, Experts) or as_sparse_block(block) is not None
        if is_separate or (layout and not layout.is_transposed):
            yield from block.experts.parameters()


def _fused_experts(model: nn.Module) -> set[int]:
    fused = (block.experts for _, block in expert_blocks(model) if fused_layout(block.experts))
    return {id(each) for experts in fused for each in experts.parameters()}


def routing_blocks(model: nn.Module) -> dict[int, Any]:
    """The modules that route tokens to experts, by the number of their decoder block."""
    return {block_of(f"{path}."): block for path, block in expert_blocks(model)}


def separate_routers(model: Any) -> dict[int, nn.Module]:
    carry_state = architecture_of(model.config.model_type).routers_carry_state
    found = (
        (path, separate_router(path, block, carries_state=carry_state))
        for path, block in expert_blocks(model)
    )
    return {block_of(f"{path}."): router for path, router in found if router is not None}


def _read_on_use(owner: nn.Module, read: Mapping[Tensor, Callable[[], Tensor]]) -> None:
    """The parameters in `read` then have their values only while `owner` runs."""
    stand_ins = {each: each.data for each in owner.parameters() if each in read}

    def use(values: Callable[[Any], Tensor]) -> None:
        for each in stand_ins:
            each.data = values(each)

    owner.register_forward_pre_hook(lambda *_: use(lambda each: read[each]()))
    owner.register_forward_hook(lambda *_: use(stand_ins.__getitem__))


def _through_fp8_cache(
    scales: Mapping[str, Tensor],
    attend: Callable[..., Any],
    module: Any,
    query: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A scale is for all heads or for each, and is 1 where the checkpoint has none."""
    key, value = (
        outside_precise_mode(fake_fp8)(x, scales.get(name, torch.ones(1)).view(-1, 1, 1))
        for name, x in zip("kv", args, strict=False)
    )
    return attend(module, query, key, value, *args[2:], **kwargs)


class ReferenceRunner:
    """The reference on the CPU, with a placeholder for each of the layers in `replaced`.

    The reference itself is not changed. Tensors that need no conversion are shared with it.
    """

    def __init__(
        self, reference: Reference, replaced: Collection[str], precise: torch.dtype | None = None
    ) -> None:
        """With `precise`, it computes in that dtype and not in the one that is served."""
        self._reference, self._precise = reference, precise
        model = reference.model
        self.served: torch.dtype = model.dtype
        self.dtype = precise or self.served
        refs = {path: ref for path, ref in reference.modules.items() if ref.name in replaced}
        # deepcopy takes what it finds in its memo, so it copies neither these layers nor weights.
        memo: dict[int, Any] = {
            id(model.get_submodule(path)): self._placeholder(path, ref)
            for path, ref in refs.items()
        }
        inside_replaced, unread = tuple(f"{path}." for path in refs), {}
        stay_narrow, of_experts = set(map(id, _large_weights(model))), _fused_experts(model)
        parameters = model.named_parameters(remove_duplicate=False)
        for name, tensor in (*parameters, *model.named_buffers()):
            if name.startswith(inside_replaced) or id(tensor) in memo:
                continue
            if tensor.is_meta and id(tensor) in of_experts & stay_narrow:
                stand_in = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                memo[id(tensor)] = nn.Parameter(stand_in, False)
                unread[memo[id(tensor)]] = partial(reference.offloaded.read, tensor, name)
                continue
            moved = reference.values_of(name, tensor)
            moved = moved if id(tensor) in stay_narrow else self._widened(moved)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(moved, False) if is_parameter else moved
        self.model: Any = copy_without_hooks(model, memo).eval()
        follow(self.model, {*reference.accepted, *recorded_in(model)})
        replace_modules(self.model, as_sparse_block)
        for module in self.model.modules():
            _make_portable(module)
        install_placeholders(self.model, reference.attention, lambda *x: self._layer_output(*x))
        self.expert_blocks = routing_blocks(self.model)
        self.separate_routers = separate_routers(self.model)
        for block in self.expert_blocks.values() if unread else ():
            _read_on_use(block.experts, unread)
        # By the engine's block, a wrapper of its attention function. That is its first argument.
        self.attention: dict[int, Callable[..., Any]] = {}
        modules = attention_modules(self.model)
        blocks = {module: reference.engine_block(path) for path, module in modules.items()}
        # A block with several attention modules has no one site for them.
        counts = Counter(blocks.values())
        self._attention_blocks = {module: at for module, at in blocks.items() if counts[at] == 1}

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._precise) if self._precise and tensor.is_floating_point() else tensor

    def _placeholder(self, path: str, ref: LayerRef) -> _Placeholder:
        original = self._reference.model.get_submodule(path)

        def attribute(name: str) -> Any:
            if self._reference.is_quantized(ref.name) and name in ("weight", "bias"):
                raise WeightReadError(REFUSALS["weight-read"].message(ref.name), ref.name)
            value = getattr(original, name)
            if isinstance(value, Tensor):
                return self._widened(self._reference.values_of(f"{path}.{name}", value))
            return value

        return _Placeholder(ref, lambda name, x: self._layer_output(name, x), attribute)

    def _attend(self, function: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        block = self._attention_blocks.get(module)
        if block is not None and (scales := self._reference.kv_scales) is not None:
            function = partial(_through_fp8_cache, scales.get(block, {}), function)
        if block in self.attention:
            function = partial(self.attention[block], function)
        return function(module, *args, **kwargs)

    @contextlib.contextmanager
    def running(self, layer_output: LayerOutput) -> Iterator[None]:
        """Inside this, the model or any of its modules can be called."""
        self._layer_output, find = layer_output, ALL_ATTENTION_FUNCTIONS.get_interface
        with (
            torch.no_grad(),
            # Each model has its own eager function, which only this lookup is told of.
            replaced_attributes(
                ALL_ATTENTION_FUNCTIONS, get_interface=lambda *x: partial(self._attend, find(*x))
            ),
            PreciseMode(self._precise) if self._precise else contextlib.nullcontext(),
        ):
            yield

    def logits(self, inputs: Mapping[str, Tensor], layer_output: LayerOutput) -> Tensor:
        with self.running(layer_output):
            logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits.flatten(0, -2)
