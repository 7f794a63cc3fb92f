"""Estimates how much KL divergence each quantized layer adds, from one pass over the float model.

A small change d in a layer's output adds (g . d)^2 / 2 on average, where g is the random Fisher
gradient there. So this allows for how much the rest of the model depends on that output.
An expert sees too few tokens to be judged alone, so a block's experts count as one layer.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.pretrained import PretrainedModel
from ..checkpoint.reader import Checkpoint
from ..lockstep.references.reference import Reference, rebuilt_reference
from ..models.names import with_all_experts
from ..models.preparation import prepare
from ..numerics.fisher import random_fisher_gradient
from ..utils.devices import usable_device
from .inputs import EvaluationInputs
from .schema import EvaluationReport, LayerError

_PASSES, _PIECES, _PIECE_TOKENS = 2, 4, 256


def why_not_ranked(original: Any, reference: Reference) -> str | None:
    """The layers get the original's inputs, which a fused rotation or scaling has changed."""
    own, paths = original.state_dict(), dict(original.named_modules())
    if stray := next((path for path in reference.modules if path not in paths), None):
        return f"the original has no layer {stray}"
    for name, tensor in reference.model.named_parameters():
        # Bias correction changes the bias of a quantized layer, and nothing around it.
        if name.rpartition(".")[0] in reference.modules or name not in own:
            continue
        if not torch.equal(tensor, own[name].to("cpu", tensor.dtype)):
            return f"its {name} is not the original's, as after a fused rotation or scaling"
    return None


def _batches(windows: Sequence[list[int]]) -> Tensor:
    """Pieces from all over the text. Each starts as a window does, with any BOS token."""
    size = min(_PIECE_TOKENS, len(windows[0]))
    cuts = [(window, at) for window in windows for at in range(1, len(window) - size + 2, size - 1)]
    chosen = torch.linspace(0, len(cuts) - 1, _PASSES * _PIECES).long().tolist()
    pieces = [window[:1] + window[at : at + size - 1] for window, at in (cuts[i] for i in chosen)]
    return torch.tensor(pieces).view(_PASSES, _PIECES, size)


def _layer_kl(reference: Reference, path: str, x: Tensor, y: Tensor, gradient: Tensor) -> float:
    ref = reference.modules[path]
    rows = x.flatten(0, -2).to(reference.model.dtype) if x.is_floating_point() else x.flatten()
    quantized = reference.evaluator(ref.name, x.device)(rows, None).result
    quantized = quantized if ref.out_indices is None else quantized[:, ref.out_indices]
    change = quantized.view(y.shape).float() - y.float()
    return float((change * gradient).sum(-1).square().sum()) / 2


def estimate_kl(
    original: Any, references: Mapping[str, Reference], windows: Sequence[list[int]]
) -> dict[str, dict[str, float]]:
    """For each reference, the divergence per token that each of its layers adds."""
    batches, generator = _batches(windows), torch.Generator().manual_seed(0)
    found: dict[str, dict[str, float]] = {name: defaultdict(float) for name in references}

    def on_gradient(path: str, layer: nn.Module, x: Tensor, gradient: Tensor) -> None:
        y = layer.forward(x)
        for name, reference in references.items():
            if path in reference.modules and x.numel():
                kl = _layer_kl(reference, path, x, y, gradient)
                found[name][with_all_experts(path)] += kl / batches.numel()

    def on_output(path: str, layer: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        y = y if y.requires_grad else y.requires_grad_().clone()
        y.register_hook(partial(on_gradient, path, layer, inputs[0].detach()))
        return y

    with ExitStack() as hooks:
        for path in {path for each in references.values() for path in each.modules}:
            layer = original.get_submodule(path)
            hooks.enter_context(layer.register_forward_hook(partial(on_output, path)))
        original.eval().requires_grad_(False)
        for batch in batches.to(original.device):
            logits = original(input_ids=batch, use_cache=False).logits
            logits.backward(random_fisher_gradient(logits, generator))
    return found


def _ranked(
    kl: Mapping[str, float], reference: Reference, checkpoint: Checkpoint
) -> list[LayerError]:
    extra = Counter[str]()
    for path, ref in reference.modules.items():
        layer = reference.layers[ref.name]
        in_float = layer.out_features * layer.in_features * checkpoint.dtype.itemsize
        tensors = checkpoint.load(ref.name).tensors
        stored = sum(tensor.nbytes for key, tensor in tensors.items() if key != "bias")
        share = 1 if ref.out_indices is None else len(ref.out_indices) / layer.out_features
        extra[with_all_experts(path)] += round((in_float - stored) * share)
    errors = (LayerError(name=name, kl=kl[name], extra_bytes=extra[name]) for name in kl)
    return sorted(errors, key=lambda error: -error.kl)


def with_rankings(report: EvaluationReport, inputs: EvaluationInputs) -> EvaluationReport:
    """Call this once the engines have ended, since the whole float model goes to the device."""
    original, notes, references = PretrainedModel(str(inputs.original.folder)), [], {}
    model = prepare(original.load(allow_unused=True))
    ours: dict[str, Checkpoint] = {}
    for name in (each.name for each in report.checkpoints):
        if not isinstance(checkpoint := inputs.checkpoints[name], Checkpoint):
            notes.append(f"The layers of {name} are not ranked: it is of another method.")
            continue
        reference, ours[name] = rebuilt_reference(checkpoint), checkpoint
        if why := why_not_ranked(model, reference):
            notes.append(f"The layers of {name} are not ranked: {why}.")
        elif reference.modules:
            references[name] = reference
    try:
        device = usable_device(None)
        kl = estimate_kl(model.to(device), references, inputs.windows) if references else {}
    except torch.OutOfMemoryError:
        kl = {}
        notes.append("No layers are ranked: the float model and its gradients do not fit the GPU.")
    layers = {name: _ranked(kl[name], references[name], ours[name]) for name in kl}
    checkpoints = [
        each.model_copy(update={"layers": layers.get(each.name, [])}) for each in report.checkpoints
    ]
    return report.model_copy(update={"checkpoints": checkpoints, "notes": report.notes + notes})
