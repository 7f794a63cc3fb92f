"""The live Brevitas model as the reference for lockstep."""

from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint.reader import Checkpoint
from ...checkpoint.rebuild import LayerRef
from ...errors import RefusedError
from ...lockstep.references.reference import Reference
from .attention import live_attention
from .live_layer import LiveLayer
from .quant_model import QuantModel


def unrounded_frequencies(model: nn.Module) -> dict[str, Tensor]:
    """The float32 values, which vLLM uses, of rotary frequencies that `model.to(dtype)` rounded."""
    restored = {}
    for name, buffer in model.named_buffers():
        owner, _, own = name.rpartition(".")
        rotary: Any = model.get_submodule(owner)
        if own.endswith("inv_freq") and buffer.itemsize == 2 and hasattr(rotary, "config"):
            fresh = type(rotary)(rotary.config).get_buffer(own)
            if torch.equal(fresh.to(buffer), buffer):
                restored[name] = fresh
    return restored


def live_reference(quant_model: QuantModel, checkpoint: Checkpoint) -> Reference:
    model, modules = quant_model.model, quant_model.layers
    frequencies = unrounded_frequencies(model)
    ours = {
        name: (layer.out_features, layer.padded_in_features, len(layer.scheme.transforms))
        for name, layer in checkpoint.layers.items()
    }
    theirs = {name: (*f.core.weight.shape, len(f.transforms)) for name, f in modules.items()}
    odd = [name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name)]
    odd += sorted(quant_model.attention.keys() ^ checkpoint.attention.keys())
    if odd or model.dtype != checkpoint.dtype:
        raise RefusedError(
            f"The reference and the checkpoint differ in {odd[0] if odd else 'dtype'}. Pass the "
            "model that was exported, or no reference."
        )
    note = ", with its rotary frequencies in float32 again" if frequencies else ""
    return Reference(
        f"the live Brevitas model{note}",
        model,
        quant_model.architecture,
        checkpoint.layers,
        {layer.path: LayerRef(name) for name, layer in modules.items()},
        lambda name, device: LiveLayer(modules[name], device),
        buffers=frequencies,
        stored=checkpoint.load,
        attention={
            name: live_attention(quant_model.attention[name], layer)
            for name, layer in checkpoint.attention.items()
        },
    )
