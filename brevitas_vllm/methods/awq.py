"""AWQ, in AutoAWQ's `gemm` layout."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from compressed_tensors.entrypoints.convert import AutoAWQConverter

from .compressed import decompress_converted
from .layer import MethodLayer, Quantization, StoredTensors, owners, unsupported


def _layer(name: str, has_zero_point: bool, tensors: StoredTensors) -> MethodLayer:
    own = [
        x for key in ("qweight", "scales", "qzeros") if (x := f"{name}.{key}") in tensors.names()
    ]
    columns, (groups, rows) = tensors.shape(own[0])[0], tensors.shape(f"{name}.scales")
    converter = AutoAWQConverter(4, columns // groups, has_zero_point, ignore=())
    (scheme,) = converter.update_config(None).config_groups.values()
    decode = partial(decompress_converted, converter, own, tensors, scheme)
    return MethodLayer(name, (rows, columns), own, scheme.weights, decode)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    bits, layout = config.get("bits", config.get("w_bit")), str(config.get("version", "gemm"))
    if (bits, layout.lower()) != (4, "gemm"):
        raise unsupported("config.json", f"AWQ of {bits} bits in the layout {layout}")
    names = owners(tensors, "qweight")
    return Quantization([_layer(name, config["zero_point"], tensors) for name in names])
