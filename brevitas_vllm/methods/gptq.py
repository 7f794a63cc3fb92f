"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from .layer import MethodLayer, Quantization, StoredTensors, owners, unsupported

_REORDERED = "groups in the order of the activations (desc_act)"


class _KeepsWeight(TorchFunctionMode):
    """AutoRound's layer decodes its weight only on the way to a matmul."""

    weight: Tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.matmul:
            self.weight = args[1].T
        return func(*args, **kwargs or {})


def _layer(name: str, config: Mapping[str, Any], tensors: StoredTensors) -> MethodLayer:
    own = {key: f"{name}.{key}" for key in ("qweight", "qzeros", "scales")}
    # The config may give some layers other widths by patterns, and the shapes show the result.
    groups, rows = tensors.shape(own["scales"])
    bits = 32 * tensors.shape(own["qzeros"])[1] // rows
    columns = 32 * tensors.shape(own["qweight"])[0] // bits
    size = config["group_size"]
    if -(-columns // size) != groups:
        size = columns // groups
    indices = [full for full in [f"{name}.g_idx"] if full in tensors.names()]
    if not all(tensors.read(full).equal(torch.arange(columns) // size) for full in indices):
        raise unsupported(name, _REORDERED)

    def decode(device: torch.device) -> Tensor:
        # This import takes seconds, and `inspect` does without it.
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        # With `g_idx`, the library fails on a layer that has more outputs than inputs. Without it,
        # the library needs whole groups, so the last one is padded.
        layer = QuantLinear(bits, size, groups * size, rows, bias=False).float()
        state = {key: tensors.read(full) for key, full in own.items()}
        missing = len(layer.qweight) - len(state["qweight"])
        layer.load_state_dict(state | {"qweight": pad(state["qweight"], (0, 0, 0, missing))})
        kept = _KeepsWeight()
        with kept:
            layer(torch.zeros(1, groups * size))
        return kept.weight[:, :columns].to(device)

    weights = QuantizationArgs(num_bits=bits, group_size=size, symmetric=config["sym"])
    return MethodLayer(name, (rows, columns), [*own.values(), *indices], weights, decode)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    if (layout := config.get("checkpoint_format", "gptq")) != "gptq":
        raise unsupported("config.json", f"the checkpoint_format {layout}")
    if config.get("desc_act") and config["group_size"] != -1:
        raise unsupported("config.json", _REORDERED)
    return Quantization([_layer(name, config, tensors) for name in owners(tensors, "qweight")])
