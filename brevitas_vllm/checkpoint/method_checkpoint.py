"""A checkpoint of another quantization method, which vLLM serves without our plugin."""

import re
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import safe_open
from torch import Tensor

from ..errors import RefusedError
from ..methods import METHODS
from ..methods.layer import MethodLayer, unsupported
from ..models.names import block_of
from ..numerics.specs import Scheme
from ..utils.temporary_disk import check_room
from ..utils.validation import first_problem
from .files import TensorHeader, read_headers, weight_files
from .float_checkpoint import FloatCheckpoint
from .pretrained import DAMAGED_MODEL
from .quantization_config import QuantizationEntry, without_quantization
from .schema import Layer
from .writer import write_config, write_weights

_CPU = torch.device("cpu")
# Each tool has its own name for the scales of keys and values. Early ones had one for both.
_KV_SCALE = re.compile(r".*\.(kv|k|v)(_scale|_proj\.output_scale)")
_QUANTIZERS = re.compile(r".*\.(q\w+|g_idx|scales|(weight|input|output|prob|pre_quant)_\w+)")
_FLOAT_DTYPES = "float32", "bfloat16", "float16"


class _Tensors:
    """A large model has tens of thousands of scales, so each file is opened only once."""

    def __init__(self, headers: Mapping[str, TensorHeader]) -> None:
        self._headers, self._opened = headers, cache(lambda file: safe_open(file, "pt"))

    def names(self) -> Collection[str]:
        return self._headers.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._headers:
            raise RefusedError(f"{name} is missing. {DAMAGED_MODEL}")
        return self._headers[name].shape

    def read(self, name: str) -> Tensor:
        self.shape(name)
        tensor: Tensor = self._opened(self._headers[name].file).get_tensor(name)
        return tensor


class MethodCheckpoint(FloatCheckpoint):
    """transformers gets it as a float checkpoint, with the weights that the library decodes."""

    def __init__(self, folder: Path, entry: QuantizationEntry) -> None:
        self.method, self.entry = entry.method, entry
        super().__init__(folder)
        self._tensors, reader = _Tensors(self.headers), METHODS[self.method].reader()
        try:
            quantization = reader.read(entry.settings, self._tensors)
        except ValidationError as error:
            raise self._damaged(first_problem(error)) from None
        except KeyError as error:
            raise self._damaged(f"its quantization_config has no {error}") from None
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise self._damaged(str(error)) from error
        if not quantization.layers and not quantization.fp8_cache:
            raise self._damaged("it has no quantized tensor")
        self.method_layers = {layer.name: layer for layer in quantization.layers}
        self.fp8_cache = quantization.fp8_cache
        matrices = (layer for layer in quantization.layers if len(layer.shape) == 2)
        self.layers = {x.name: Layer(x.name, Scheme(), x.shape[0], x.shape[1]) for x in matrices}
        for name in self.float_names():
            is_codes = self.headers[name].dtype not in _FLOAT_DTYPES and name.endswith(".weight")
            if is_codes or _QUANTIZERS.fullmatch(name):
                raise unsupported(name, f"a tensor that is no part of a layer of {self.method}")

    def _read_headers(self) -> dict[str, TensorHeader]:
        # Without an index, vLLM reads every file, and older tools chose the name freely.
        return read_headers(weight_files(self.folder, DAMAGED_MODEL, any_name=True), DAMAGED_MODEL)

    def _damaged(self, problem: str) -> RefusedError:
        return RefusedError(
            f"{self.folder} is no {self.method} checkpoint: {problem}. {DAMAGED_MODEL}"
        )

    def float_names(self) -> list[str]:
        quantized = {name for layer in self.method_layers.values() for name in layer.tensors}
        return [x for x in self.headers if x not in quantized and not _KV_SCALE.fullmatch(x)]

    def kv_scales(self) -> dict[int, dict[str, Tensor]]:
        """By block, and then under `k` and `v`."""
        found: dict[int, dict[str, Tensor]] = {}
        for match in filter(None, map(_KV_SCALE.fullmatch, self.headers)):
            scale = self._tensors.read(match[0]).float()
            found.setdefault(block_of(match[0]), {}).update(dict.fromkeys(match[1], scale))
        return found

    def _dequantized(self, layer: MethodLayer) -> Tensor:
        try:
            return layer.dequantize(_CPU)
        except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._damaged(f"{layer.name} cannot be decoded ({error!r})") from error

    def _float_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, self._tensors.read(name)) for name in self.float_names())
        for layer in self.method_layers.values():
            yield layer.float_name, self._dequantized(layer).to(dtype)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        """The decoded weights go into a temporary folder, where a large model's then stay."""
        dtype, scratch = dtype or self.dtype, tempfile.TemporaryDirectory()
        sizes = (torch.Size(layer.shape).numel() for layer in self.method_layers.values())
        check_room(sum(sizes) * dtype.itemsize, "the decoded weights need")
        write_config(without_quantization(self.config), folder := Path(scratch.name))
        write_weights(self._float_tensors(dtype), folder)
        try:
            model = FloatCheckpoint(folder).load_model(dtype)
        except RefusedError as error:
            raise RefusedError(str(error).replace(scratch.name, str(self.folder))) from None
        weakref.finalize(model, scratch.cleanup)
        return model
