"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .layer import MethodLayer, Quantization, StoredTensors, owners, unsupported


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
    own = {key: f"{name}.{key}" for key in ("qweight", "qzeros", "scales", "g_idx")}
    own = {key: full for key, full in own.items() if key != "g_idx" or full in tensors.names()}
    # The config may give some layers other widths by patterns, and the shapes show the result.
    groups, rows = tensors.shape(own["scales"])
    bits = 32 * tensors.shape(own["qzeros"])[1] // rows
    columns = 32 * tensors.shape(own["qweight"])[0] // bits
    size = columns // groups if columns % groups == 0 else config["group_size"]

    def decode(device: torch.device) -> Tensor:
        # This import takes seconds, and `inspect` does without it.
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        layer = QuantLinear(bits, size, columns, rows, bias=False, g_idx="g_idx" in own).float()
        layer.load_state_dict({key: tensors.read(full) for key, full in own.items()})
        kept = _KeepsWeight()
        with kept:
            layer(torch.zeros(1, columns))
        return kept.weight.to(device)

    weights = QuantizationArgs(num_bits=bits, group_size=size, symmetric=config["sym"])
    return MethodLayer(name, (rows, columns), list(own.values()), weights, decode)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    if (layout := config.get("checkpoint_format", "gptq")) != "gptq":
        raise unsupported("config.json", f"the checkpoint_format {layout}")
    if config.get("desc_act") and config["group_size"] != -1:
        raise unsupported("config.json", "groups in the order of the activations (desc_act)")
    return Quantization([_layer(name, config, tensors) for name in owners(tensors, "qweight")])
