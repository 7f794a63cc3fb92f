"""A checkpoint of another quantization method, which vLLM serves without our plugin."""

import math
import re
import tempfile
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import safe_open
from torch import Tensor

from ..errors import RefusedError
from ..methods import METHODS
from ..methods.layer import MethodLayer, unsupported
from ..models.building import weightless_model
from ..models.experts import expert_blocks
from ..models.names import block_of, expert_of, names_mtp
from ..numerics.specs import Scheme
from ..utils.temporary_disk import check_room
from ..utils.validation import first_problem
from .files import TensorHeader, read_headers, weight_files
from .float_checkpoint import FloatCheckpoint
from .pretrained import DAMAGED_MODEL, PretrainedModel
from .quantization_config import QuantizationEntry, without_quantization
from .reader import check_finite
from .schema import Layer
from .writer import add_zeros, write_config, write_weights

_CPU = torch.device("cpu")
# Each tool has its own name for the scales of keys and values. Early ones had one for both.
_KV_SCALE = re.compile(r".*\.(kv|k|v)(_scale|_proj\.output_scale)")
# vLLM gives these only to a back end that computes attention in FP8, which `verify` refuses.
_ATTENTION_SCALE = re.compile(r".*\.(q_scale|q_proj\.output_scale|prob_output_scale)")
_QUANTIZERS = re.compile(
    r".*\.(qweight|qzeros|g_idx|scales|\w+_(scale|scale_inv|zero_point|g_idx))"
)
_CODES = re.compile(r"F8_\w+|uint8|I8|int32")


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
        # The blocks for multi-token prediction have the same numbers as the model's first ones.
        own = {name: x for name, x in self.headers.items() if not names_mtp(name)}
        self._tensors, reader = _Tensors(own), METHODS[self.method].reader()
        try:
            quantization = reader.read(entry.settings, self._tensors)
        except RefusedError:
            raise
        except ValidationError as error:
            raise self._damaged(first_problem(error)) from None
        except KeyError as error:
            raise self._damaged(f"its quantization_config has no {error}") from None
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise self._damaged(str(error)) from error
        if not quantization.layers and not quantization.fp8_cache:
            raise self._damaged("it has no quantized tensor")
        self.method_layers = {
            layer.name: replace(layer, dequantize=partial(self._dequantize, layer))
            for layer in quantization.layers
        }
        self.fp8_cache = quantization.fp8_cache
        matrices = (layer for layer in quantization.layers if len(layer.shape) == 2)
        self.layers = {x.name: Layer(x.name, Scheme(), x.shape[0], x.shape[1]) for x in matrices}
        for name in self.float_names():
            owner = name.rpartition(".")[0]
            # A model may have such a name of its own, as for a router's `per_expert_scale`.
            is_of_layer = owner in self.method_layers and _QUANTIZERS.fullmatch(name)
            is_matrix = len(self.headers[name].shape) > 1
            if is_of_layer or (is_matrix and _CODES.fullmatch(self.headers[name].dtype)):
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
        names = (name for name in self._tensors.names() if name not in quantized)
        return [x for x in names if not (_KV_SCALE.fullmatch(x) or _ATTENTION_SCALE.fullmatch(x))]

    def kv_scales(self) -> dict[int, dict[str, Tensor]]:
        """By block, and then under `k` and `v`."""
        found: dict[int, dict[str, Tensor]] = {}
        for match in filter(None, map(_KV_SCALE.fullmatch, self._tensors.names())):
            scale = self._tensors.read(match[0]).float()
            found.setdefault(block_of(match[0]), {}).update(dict.fromkeys(match[1], scale))
        return found

    def _dequantize(self, layer: MethodLayer, device: torch.device) -> Tensor:
        try:
            weight = layer.dequantize(device)
        except RefusedError:
            raise
        except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._damaged(f"{layer.name} cannot be decoded ({error!r})") from error
        return check_finite(layer.float_name, weight, DAMAGED_MODEL)

    def bias_of(self, layer: str) -> Tensor | None:
        return self._tensors.read(name) if (name := f"{layer}.bias") in self.headers else None

    def weightless_model(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            write_config(without_quantization(self.config), Path(folder))
            with PretrainedModel(folder).loading() as config:
                return weightless_model(config, dtype=self.dtype)

    def _expert_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of transformers' own parameters, for the experts that are quantized one by one."""
        blocks = {block_of(name) for name in self.method_layers if expert_of(name) is not None}
        return {
            name: tuple(parameter.shape)
            for path, block in (expert_blocks(self.weightless_model()) if blocks else ())
            if block_of(f"{path}.") in blocks
            for name, parameter in block.experts.named_parameters(f"{path}.experts")
        }

    def _write_float_model(self, folder: Path, dtype: torch.dtype) -> None:
        layers = [x for name, x in self.method_layers.items() if expert_of(name) is None]
        size = sum(math.prod(layer.shape) for layer in layers)
        check_room(size * dtype.itemsize, "the decoded weights need")
        floats = ((name, self._tensors.read(name)) for name in self.float_names())
        decoded = ((x.float_name, x.dequantize(_CPU).to(dtype)) for x in layers)
        write_config(without_quantization(self.config), folder)
        write_weights(chain(floats, decoded), folder)
        add_zeros(self._expert_shapes(), dtype, folder)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        """The decoded weights go into a temporary folder, where a large model's then stay.

        Experts that are quantized one by one are zeros in this model. They are most of its weights,
        and the reference decodes each when it needs it.
        """
        dtype, scratch = dtype or self.dtype, tempfile.TemporaryDirectory()
        self._write_float_model(folder := Path(scratch.name), dtype)
        try:
            model = FloatCheckpoint(folder).load_model(dtype)
        except RefusedError as error:
            raise RefusedError(str(error).replace(scratch.name, str(self.folder))) from None
        weakref.finalize(model, scratch.cleanup)
        return model
