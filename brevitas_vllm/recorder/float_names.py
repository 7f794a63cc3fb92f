"""Finds out which of a float checkpoint's layers each of vLLM's modules has loaded.

A quantization method knows its layers' names, but a float model keeps no trace of them. So the
model's own `load_weights` is given a row-order probe for each layer, and we see where it arrives.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..engines.job import FloatLayer
from ..vllm_utils.row_order_probe import row_numbers, row_order_probe, rows_loaded

_logger = logging.getLogger("vllm.brevitas")


@dataclass(frozen=True)
class LoadedRows:
    """The part of a module's output that is one layer of the checkpoint."""

    name: str
    columns: Tensor  # in the module's output on this rank
    out_indices: Tensor  # for each of them, its index among the layer's output features


def _loader_of(module: Any) -> Any:
    """A model may put a loader of its own on the weight, as Mamba-2 does for a shared group."""
    own = getattr(getattr(module, "weight", None), "weight_loader", None)
    return own if isfunction(own) else getattr(module, "weight_loader", None)


def _rows_received(
    module: Any, loader: Any, probe: Tensor, shard_id: Sequence[Any]
) -> Tensor | None:
    """For each of the module's outputs, the probe's row that it gets, or -1."""
    numbers = row_numbers(probe)
    if numbers is None or loader is None:  # A plain nn.Linear takes all rows.
        return numbers
    outputs = sum(module.output_partition_sizes)
    return rows_loaded(loader, numbers, outputs, *shard_id)


def _catch_probes(module: Any, arrivals: list[tuple[Any, Tensor]], undo: ExitStack) -> None:
    loader = _loader_of(module)

    def weight_loader(_: nn.Parameter, probe: Tensor, *args: Any, **kwargs: Any) -> None:
        if (rows := _rows_received(module, loader, probe, (*args, *kwargs.values()))) is not None:
            arrivals.append((module, rows))

    # The real weight may be tied to another module's, or have been repacked for a kernel.
    catcher = nn.Parameter(torch.empty(0), requires_grad=False)
    vars(catcher).update(output_dim=0, weight_loader=weight_loader)
    # Another method's layer may have its codes under another name.
    if hasattr(module, "weight"):
        undo.callback(setattr, module, "weight", module.weight)
    else:
        undo.callback(delattr, module, "weight")
    module.weight = catcher


class _KeepingValues(TorchDispatchMode):
    """A probe that arrives at any other tensor of the model would overwrite it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        tensors = *model.parameters(), *model.buffers()
        self._kept = {each.untyped_storage().data_ptr() for each in tensors}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor)
        if is_in_place and args[0].untyped_storage().data_ptr() in self._kept:
            return args[0]
        return func(*args, **kwargs or {})


def _send_probe(model: Any, each: FloatLayer) -> None:
    probe = row_order_probe(each.layer.out_features, each.layer.in_features)
    try:
        model.load_weights([(f"{each.layer.name}.weight", probe.T if each.transposed else probe)])
    except Exception:
        # A loader may compute with a weight, or need several at once. The layer is then left
        # without a name, and the report lists it among those that were not compared on their own.
        _logger.exception("Cannot follow %s through the model's loader", each.layer.name)


def find_float_layers(
    model: Any, modules: Collection[Any], layers: Sequence[FloatLayer]
) -> dict[Any, list[LoadedRows]]:
    """For each of `modules`, the layers that it has. One that vLLM splits up is left out."""
    found: dict[Any, list[LoadedRows]] = {module: [] for module in modules}
    arrivals: list[tuple[Any, Tensor]] = []
    with ExitStack() as undo:
        undo.enter_context(_KeepingValues(model))
        for module in modules:
            _catch_probes(module, arrivals, undo)
        for each in layers:
            arrivals.clear()
            _send_probe(model, each)
            if len({module for module, _ in arrivals}) == 1:
                # A layer that is fused on disk may arrive in several pieces.
                rows = torch.stack([rows for _, rows in arrivals]).amax(0)
                columns = (rows >= 0).nonzero().flatten()
                found[arrivals[0][0]].append(LoadedRows(each.layer.name, columns, rows[columns]))
    return found
