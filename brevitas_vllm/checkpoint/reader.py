"""Reads a checkpoint's tensors, one at a time, and checks their values."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import RefusedError
from ..numerics.linear import StoredLayer
from .digests import Digests
from .dtypes import DTYPES, dtype_name, dtype_of
from .files import TensorHeader
from .headers import CheckpointHeaders, check_headers
from .schema import DAMAGED, Layer


def is_finite(tensor: Tensor) -> bool:
    """Checks only the minimum and maximum, to avoid allocating a mask. Any NaN makes both NaN."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def check_finite(name: str, tensor: Tensor, way_out: str = DAMAGED) -> Tensor:
    """Refuses NaN in any tensor, and infinity in a weight or a bias.

    A buffer such as an attention mask may be infinite. `check_values` checks the scales.
    """
    if not is_finite(tensor) and (name.endswith(("weight", "bias")) or tensor.isnan().any()):
        raise RefusedError(f"{name} has values that are not finite. {way_out}")
    return tensor


def check_values(layer: Layer, suffix: str, tensor: Tensor, model_dtype: torch.dtype) -> None:
    if tensor.dtype != dtype_of(layer, suffix, model_dtype):
        raise layer.mistyped(suffix, dtype_name(tensor.dtype), dtype_name(model_dtype))
    if not is_finite(tensor):
        raise RefusedError(f"{layer.name}: {suffix} has values that are not finite. {DAMAGED}")
    if suffix == "weight_group":
        groups = layer.extra_shapes()["weight_scale"][0]
        if ((tensor < 0) | (tensor >= groups)).any():
            raise RefusedError(f"{layer.name}: {suffix} names groups that do not exist. {DAMAGED}")


class TensorFiles:
    """The tensors of some safetensors files."""

    def __init__(self, headers: Mapping[str, TensorHeader], digests: Digests | None = None) -> None:
        self._headers, self._digests = headers, digests

    def names(self) -> list[str]:
        return list(self._headers)

    def read(self, name: str) -> Tensor:
        if name not in self._headers:
            raise RefusedError(f"{name} is missing. {DAMAGED}")
        with safe_open(self._headers[name].file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        if self._digests:
            self._digests.check(name, tensor)
        return tensor

    def read_layer(
        self, layer: Layer, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        check_headers(self._headers, layer, shapes, dtype_name(dtype))
        tensors = {suffix: self.read(f"{layer.name}.{suffix}") for suffix in shapes}
        for suffix, tensor in tensors.items():
            check_values(layer, suffix, tensor, dtype)
        return tensors


class Checkpoint(CheckpointHeaders):
    def __init__(
        self, folder: Path, config_folder: Path | None = None, *, being_written: bool = False
    ) -> None:
        super().__init__(folder, config_folder, being_written=being_written)
        self.dtype = DTYPES[self.manifest.dtype]
        self.weights = TensorFiles(self.headers, self.digests)
        self.extras = TensorFiles(self.extra_headers, self.digests)

    def check_digests(self) -> None:
        """Each read checks its own tensor. This checks them all, before any work is spent."""
        if self.digests:
            for file in sorted({x.file for x in (self.headers | self.extra_headers).values()}):
                with safe_open(file, "pt") as opened:
                    for name in opened.offset_keys():
                        self.digests.check(name, opened.get_tensor(name))

    def read_float(self, name: str) -> Tensor:
        return check_finite(name, self.weights.read(name))

    def read_extras(self, layer: Layer) -> dict[str, Tensor]:
        return self.extras.read_layer(layer, layer.extra_shapes(), self.dtype)

    def load(self, name: str) -> StoredLayer:
        layer = self.layers[name]
        tensors = self.weights.read_layer(layer, layer.row_shapes(), self.dtype)
        return StoredLayer(layer.scheme, layer.in_features, tensors | self.read_extras(layer))
