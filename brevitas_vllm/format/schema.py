"""The `quantization_config` of config.json, and the tensors that it calls for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from ..errors import RefusedError
from ..numerics.packing import packed_width
from ..numerics.specs import Scheme
from ..sharding import Shard

METHOD = "brevitas"
FORMAT_VERSION = 1
EXTRAS = "brevitas/extras.safetensors"
DAMAGED = "The checkpoint is damaged or belongs to another config.json; export it again."
BATCH_WARNING = (
    "This checkpoint has dynamic per-tensor input scales, so a request's output depends on the "
    "other tokens in its batch."
)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LayerEntry(_Strict):
    scheme: str
    rows: PositiveInt
    columns: PositiveInt
    bias: bool = False


class Manifest(_Strict):
    """Which layers are quantized, and how. Layers have their names in the transformers model."""

    quant_method: Literal["brevitas"] = "brevitas"
    format_version: Literal[1] = 1
    dtype: Literal["float32", "bfloat16", "float16"]
    schemes: dict[str, Scheme]
    layers: dict[str, LayerEntry]

    @model_validator(mode="after")
    def _schemes_exist(self) -> Self:
        for name, entry in self.layers.items():
            if entry.scheme not in self.schemes:
                raise ValueError(f"{name} has the undefined scheme {entry.scheme!r}")
        return self

    @property
    def depends_on_batch(self) -> bool:
        return any(s.input and s.input.depends_on_batch for s in self.schemes.values())

    def layer(self, name: str) -> "Layer":
        entry = self.layers[name]
        return Layer(name, self.schemes[entry.scheme], entry.rows, entry.columns, entry.bias)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


@dataclass(frozen=True)
class Layer:
    """A linear layer as the checkpoint has it: whole, and not fused by the engine."""

    name: str
    scheme: Scheme
    rows: int
    columns: int
    bias: bool = False

    def row_widths(self, shard: Shard | None = None) -> dict[str, int]:
        """The width of each tensor that has one row for each output, whole or for a shard."""
        shard = shard or Shard(self.columns)
        spec = self.scheme.weight
        if spec is None:
            return {"weight": shard.size}
        groups = shard.group_count(spec.group_size)
        widths = {
            "weight_packed": packed_width(shard.size, spec.element.bits),
            "weight_scale": groups,
        }
        return widths | {"weight_zero_point": groups} if spec.zero_point else widths

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {suffix: (self.rows, width) for suffix, width in self.row_widths().items()}
        return {**shapes, "bias": (self.rows,)} if self.bias else dict(shapes)

    def extra_shapes(self) -> dict[str, tuple[int, ...]]:
        spec = self.scheme.input
        if spec is None or spec.dynamic:
            return {}
        return {"input_scale": (), **({"input_zero_point": ()} if spec.zero_point else {})}

    def dtype_of(self, suffix: str, model_dtype: torch.dtype) -> torch.dtype:
        if suffix.startswith("input_") and self.scheme.input and self.scheme.input.float32_scale:
            return torch.float32
        return torch.uint8 if suffix == "weight_packed" else model_dtype

    def misshapen(self, suffix: str, found: tuple[int, ...]) -> RefusedError:
        needed = (self.row_shapes() | self.extra_shapes())[suffix]
        return RefusedError(
            f"{self.name}: {suffix} has shape {list(found)}, but {self.rows} outputs and "
            f"{self.columns} inputs with {self.scheme} need {list(needed)}. {DAMAGED}"
        )

    def missing(self, suffix: str) -> RefusedError:
        return RefusedError(f"{self.name}: {suffix} is missing. {DAMAGED}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_manifest(layers: list[Layer], dtype: torch.dtype) -> Manifest:
    ids: dict[Scheme, str] = {}
    entries = {
        layer.name: LayerEntry(
            scheme=ids.setdefault(layer.scheme, f"s{len(ids)}"),
            rows=layer.rows,
            columns=layer.columns,
            bias=layer.bias,
        )
        for layer in layers
    }
    schemes = {name: scheme for scheme, name in ids.items()}
    return Manifest.model_validate(
        {"dtype": dtype_name(dtype), "schemes": schemes, "layers": entries}
    )


def parse_manifest(config: Mapping[str, Any]) -> Manifest:
    version = config.get("format_version")
    if version != FORMAT_VERSION:
        raise RefusedError(
            f"config.json: format_version is {version!r}, but this release of brevitas-vllm reads "
            f"{FORMAT_VERSION}. Upgrade brevitas-vllm, or export the model again."
        )
    try:
        return Manifest.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(["quantization_config", *map(str, first["loc"])])
        raise RefusedError(
            f"config.json: {where}: {first['msg']}. If a newer brevitas-vllm wrote it, upgrade; "
            "otherwise export the model again."
        ) from None
