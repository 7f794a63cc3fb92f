"""Records the ops between the layers: norms, activations, rotary embeddings and all-reduces.

In a compiled model, only the norms of the residual stream are recorded, and only by values that a
fused kernel writes out too. So the compiler can still fuse an all-reduce into its norm.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from ..lockstep.ops import ACTIVATION, NORM, ROTARY
from ..lockstep.sites.op_calls import ALL_REDUCE, OpCall, norm_input
from ..models.names import in_block, in_tower, is_norm
from ..numerics.bounds import relative_error
from ..numerics.row_sums import row_sums
from ..utils.patching import replaced_attributes
from ..vllm_utils.observing import OBSERVER, observe
from .base import RankRecorder, wrap_method
from .tap import Tap

_ACTIVATION_MODULES = (
    activation.__name__,
    nn.modules.activation.__name__,
    "transformers.activations",
)
# The attributes of a module that `replay` needs to build it again.
_SETTINGS = "variance_epsilon", "eps", "approximate", "head_size", "rotary_dim", "is_neox_style"
_PLAIN_ARGUMENTS = {
    "self",
    "approximate",
    "inplace",
    "compile_native",
    "enforce_enable",
    "args",
    "kwargs",
}
_SMALL_BATCH = 64
# The squares of these lie around the usual epsilons.
_PROBE_SIZES = 2.0 ** torch.tensor([[-6], [-9], [-12]], device="cpu")
Tensors = Sequence[Tensor]


def _own_class(module: nn.Module) -> Any:
    """`replay` builds vLLM's or torch's class, since that of a model or a vendor may need more."""
    owners = "vllm.model_executor.layers.", "torch."
    return next(each for each in type(module).__mro__ if each.__module__.startswith(owners))


def _settings(module: nn.Module) -> dict[str, Any]:
    own = _own_class(module)
    found = {name: getattr(module, name) for name in _SETTINGS if hasattr(module, name)}
    return {"class": None if own is nn.Module else own.__name__, **found}


def _tensors(value: Any) -> tuple[Tensor, ...]:
    return tuple(
        x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, Tensor)
    )


def _watch(owner: Any, method: str, report: Callable[[Tensors, Tensors], None]) -> None:
    pending: list[Tensors] = []

    def run(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compute(*args, **kwargs)
        # Many of these ops overwrite their inputs.
        observe(pending.append, _tensors((*args, *kwargs.values())))
        result = compute(*args, **kwargs)
        observe(lambda outputs: report(pending.pop(), outputs), _tensors(result))
        return result

    wrap_method(owner, method, run)


class _OpRecorder:
    def __init__(self, recorder: RankRecorder) -> None:
        self._recorder, self._device = recorder, next(recorder.model.parameters()).device
        self._hidden_size = recorder.hidden_size
        # All blocks may share one module for any other op, so that is named by the latest norm.
        self._step: object = None
        self._latest_norm, self._counts = "", Counter[str]()

    def _follow_step(self, norm: str = "") -> None:
        if norm or self._step is not self._recorder.step:
            self._step, self._counts = self._recorder.step, Counter()
            self._latest_norm = norm or "the embedding"

    def _by_token(self, x: Tensor) -> Tensor:
        """transformers has a batch dimension in front, and may have the heads before the tokens."""
        count = len(self._recorder.step.positions or ())
        at = next((at for at, size in enumerate(x.shape[:-1]) if size == count), None)
        x = x[:, None] if x.ndim == 1 else x
        if at is None:
            return x.flatten(0, -2)
        return x.movedim(at, 0).squeeze(1) if at and x.ndim > 2 else x

    def _call(self, kind: str, settings: Any, inputs: Tensors, outputs: Tensors) -> OpCall:
        rows = (tuple(self._by_token(x).flatten(1) for x in own) for own in (inputs, outputs))
        return OpCall(kind, {**settings, "width": inputs[0].shape[-1]}, *rows)

    def _again(self, forward: Callable[..., Any], inputs: Tensors) -> list[Tensor]:
        with replaced_attributes(OBSERVER, active=False):
            result = forward(*(x.to(self._device, copy=True).contiguous() for x in inputs))
        return [x.cpu() for x in _tensors(result)]

    def _batch_dependence(self, forward: Any, inputs: Tensors, call: OpCall) -> Tensor:
        """Each row's change if the rows come in small batches, and in the opposite order."""
        tokens = self._recorder.tokens
        batches = zip(
            *(self._by_token(x)[:tokens].flip(0).split(_SMALL_BATCH) for x in inputs), strict=True
        )
        results = zip(*(self._again(forward, batch) for batch in batches), strict=True)
        pairs = zip(call.outputs, results, strict=False)
        errors = [
            relative_error(own[:tokens], torch.cat(again).flip(0).flatten(1))
            for own, again in pairs
        ]
        return torch.stack(errors).amax(0).float()

    def _add_row_wise(
        self, path: str, forward: Any, inputs: Tensors, call: OpCall, *, is_whole: bool = False
    ) -> None:
        sample = None if is_whole else self._recorder.sample(len(call.output))
        if sample:
            sample = replace(sample, batch_dependence=self._batch_dependence(forward, inputs, call))
            if call.kind == NORM.name:
                wiring = self._recorder.miswiring(norm_input(call), sample, after_stream=True)
                sample = replace(sample, miswiring=wiring)
        self._recorder.add(path, call, sample)

    def watch_norm(self, path: str, module: Any) -> None:
        recorder, settings, forward = self._recorder, _settings(module), module.forward

        def is_understood(inputs: Tensors, outputs: Tensors) -> bool:
            """A second tensor is the residual, which only vLLM's own classes are sure to add."""
            return len(inputs) == len(outputs) and len(inputs) in (1, 1 + bool(settings["class"]))

        def report(inputs: Tensors, outputs: Tensors) -> None:
            if not (is_understood(inputs, outputs) and recorder.is_first_call(path)):
                return
            call = self._call(NORM.name, settings, inputs, outputs)
            is_of_stream = inputs[0].shape[-1] == call.output.shape[1] == self._hidden_size
            if is_of_stream:
                self._follow_step(path)
                if path not in recorder.recording.probes:
                    noise = torch.randn(
                        self._hidden_size, generator=torch.Generator(), device="cpu"
                    )
                    x = (_PROBE_SIZES * noise).to(inputs[0].dtype)
                    recorder.recording.probes[path] = recorder.spilled(
                        (x, self._again(forward, [x])[0])
                    )
            # The head needs the last norm's row for each request.
            is_whole = not in_block(path) or bool(
                recorder.sampling and recorder.sampling.whole_norms
            )
            self._add_row_wise(path, forward, inputs, call, is_whole=is_whole)
            recorder.stream = norm_input(call) if is_of_stream else recorder.stream

        def tapped(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = compute(*args, **kwargs)
            if not torch.compiler.is_compiling():
                return result
            inputs, outputs = _tensors((*args, *kwargs.values())), _tensors(result)
            if not (is_understood(inputs, outputs) and inputs[0].shape[-1] == self._hidden_size):
                return result
            if len(outputs) == 2:
                return tap(outputs[1], outputs[0]), outputs[1]
            return result if isinstance(result, tuple) else tap(inputs[0], result)

        tap = Tap(lambda x, output: report([x], [output]))
        _watch(module, "forward", report)
        wrap_method(module, "forward", tapped)

    def _name_in_step(self, kind: str) -> str:
        self._follow_step()
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]} after {self._latest_norm}"

    def watch_activation(self, module: Any) -> None:
        settings, forward = _settings(module), module.forward
        # `replay` could not give the activation any other argument, such as a limit.
        if inspect.signature(_own_class(module).__init__).parameters.keys() - _PLAIN_ARGUMENTS:
            settings["class"] = None

        def report(inputs: Tensors, outputs: Tensors) -> None:
            if len(inputs) == len(outputs) == 1:
                call = self._call(ACTIVATION.name, settings, inputs, outputs)
                self._add_row_wise(self._name_in_step(ACTIVATION.name), forward, inputs, call)

        _watch(module, "forward", report)

    def watch_other(self, owner: Any, method: str, kind: str, settings: Any) -> None:
        def report(inputs: Tensors, outputs: Tensors) -> None:
            if not (inputs and outputs):
                return
            name, call = self._name_in_step(kind), self._call(kind, settings, inputs, outputs)
            rows = {len(x) for x in (*call.inputs, *call.outputs)}
            if len(rows) != 1:
                return
            sample = self._recorder.sample(*rows)
            if sample and kind == ALL_REDUCE:
                x, output = call.inputs[0][: sample.count], call.output[: sample.count]
                sample = replace(sample, sums=row_sums(x, x, output))
            self._recorder.add(name, call, sample)

        _watch(owner, method, report)


def attach(recorder: RankRecorder) -> None:
    ops = _OpRecorder(recorder)
    for path, module in recorder.model.named_modules():
        if in_tower(path):
            continue
        if isinstance(module, RotaryEmbeddingBase):
            ops.watch_other(module, "forward", ROTARY.name, _settings(module))
        elif is_norm(module):
            ops.watch_norm(path, module)
        elif any(each.__module__ in _ACTIVATION_MODULES for each in type(module).__mro__):
            ops.watch_activation(module)
    if (group := get_tp_group()).world_size > 1:
        ops.watch_other(group, "all_reduce", ALL_REDUCE, {"ranks": group.world_size})
