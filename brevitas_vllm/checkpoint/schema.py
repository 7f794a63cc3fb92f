"""The `quantization_config` of config.json, and the tensors that it calls for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..errors import FormatError, RefusedError
from ..numerics.sharding import Shard
from ..numerics.specs import LARGEST_WIDTH, FloatFormat, Rotation, Scheme, packed_width, widths
from ..refusals import LayerFacts
from ..utils.validation import first_problem

METHOD = "brevitas"
# Version 2 adds quantized attention, and version 3 activations with quantized scales.
FORMAT_VERSIONS = 1, 2, 3
EXTRAS = "brevitas/extras.safetensors"
DAMAGED = "The checkpoint is damaged or belongs to another config.json; export it again."
BATCH_WARNING = (
    "This checkpoint has dynamic per-tensor scales, so a request's output depends on the "
    "other tokens in its batch."
)

# An "added" bias is one that the model's config does not call for. Bias correction adds these.
Bias = Literal["model", "added"]
Kind = Literal["linear", "head", "embedding"]
Operand = Literal["query", "key", "value", "softmax"]
OPERANDS: tuple[Operand, ...] = get_args(Operand)
_FIXED_DTYPES = {"weight_packed": "uint8", "weight_group": "int32"}
_Width = Annotated[int, Field(gt=0, le=LARGEST_WIDTH)]


def _lowest_version(schemes: Iterable[Scheme], has_attention: bool) -> int:
    """A checkpoint is written in this version, so that as many releases as possible read it."""
    specs = (spec for scheme in schemes for spec in scheme.activations.values())
    return 3 if any(spec.scale_quantizer for spec in specs) else 2 if has_attention else 1


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LayerEntry(_Strict):
    scheme: str
    rows: _Width  # out_features
    columns: _Width  # in_features
    bias: Bias | None = None
    kind: Kind = "linear"


class AttentionEntry(_Strict):
    """Names each operand's scheme, which has at most a rotation and an input quantizer."""

    head_size: _Width
    query: str
    key: str
    value: str
    softmax: str | None = None


class Manifest(_Strict):
    """Which layers are quantized, and how. A layer's name is the prefix of its tensors' names."""

    quant_method: Literal["brevitas"] = "brevitas"
    format_version: Literal[1, 2, 3] = 1
    dtype: Literal["float32", "bfloat16", "float16"]
    # The type of the live model. config.json may name another, equivalent type that vLLM has.
    model_type: str | None = None
    # A converted checkpoint was never compared with the live model, and so has no witnesses.
    origin: Literal["converted"] | None = None
    schemes: dict[str, Scheme]
    layers: dict[str, LayerEntry]
    attention: dict[str, AttentionEntry] | None = None

    @model_validator(mode="after")
    def _layers_fit_their_schemes(self) -> Self:
        for name, entry in self.layers.items():
            if not name.isprintable():
                raise ValueError(f"the layer {name!r} has a control character in its name")
            if entry.scheme not in self.schemes:
                raise ValueError(f"{name} has the undefined scheme {entry.scheme!r}")
            if not self.layer(name).scheme.weight and entry.kind == "embedding":
                raise ValueError(f"{name} is an embedding, and must have a weight quantizer")
        return self

    @model_validator(mode="after")
    def _version_fits_its_content(self) -> Self:
        if self.format_version != _lowest_version(self.schemes.values(), bool(self.attention)):
            raise ValueError(
                "format_version is 3 if the scales of activations are quantized. Otherwise "
                "format_version is 2 if attention is quantized, and 1 if it is not"
            )
        return self

    @model_validator(mode="after")
    def _attention_fits_its_schemes(self) -> Self:
        for name, entry in (self.attention or {}).items():
            if not name.isprintable():
                raise ValueError(f"the layer {name!r} has a control character in its name")
            for scheme in {getattr(entry, each) for each in OPERANDS} - {None, *self.schemes}:
                raise ValueError(f"{name} has the undefined scheme {scheme!r}")
            self.attention_layer(name)
        return self

    @property
    def depends_on_batch(self) -> bool:
        return any(scheme.depends_on_batch for scheme in self.schemes.values())

    def layer(self, name: str) -> "Layer":
        entry = self.layers[name]
        scheme = self.schemes[entry.scheme]
        return Layer(name, scheme, entry.rows, entry.columns, entry.bias, entry.kind)

    def attention_layer(self, name: str) -> "AttentionLayer":
        entry = (self.attention or {})[name]
        ids = {each: getattr(entry, each) for each in OPERANDS}
        schemes = {each: self.schemes[own] for each, own in ids.items() if own is not None}
        return attention_layer(name, entry.head_size, schemes)

    @property
    def attention_layers(self) -> dict[str, "AttentionLayer"]:
        return {name: self.attention_layer(name) for name in self.attention or ()}

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


@dataclass(frozen=True)
class Layer:
    """A layer as the checkpoint has it: whole, and not fused by the engine."""

    name: str
    scheme: Scheme
    out_features: int
    in_features: int  # before a rotation pads the input
    bias: Bias | None = None
    kind: Kind = "linear"

    def __post_init__(self) -> None:
        edges = pairwise(widths(self.in_features, self.scheme.transforms))
        for spec, (before, after) in zip(self.scheme.transforms, edges, strict=True):
            if isinstance(spec, Rotation) and (after < before or after % spec.size):
                raise FormatError(f"{self.name} has {before} inputs, which do not fit its {spec}")
        if self.kind == "embedding" and (self.bias or self.scheme != Scheme(self.scheme.weight)):
            raise FormatError(f"{self.name} is an embedding, and can have only a weight quantizer")

    @property
    def padded_in_features(self) -> int:
        return widths(self.in_features, self.scheme.transforms)[-1]

    def facts(self, **more: Any) -> LayerFacts:
        """For the table of refusals. `more` has what the caller knows about the model."""
        return LayerFacts(self.name, self.scheme, self.kind == "head", bool(self.bias), **more)

    def _scale_suffixes(self) -> list[str]:
        spec = self.scheme.weight
        return ["weight_scale", "weight_zero_point"][: 1 + spec.zero_point] if spec else []

    def row_widths(self, shard: Shard | None = None) -> dict[str, int]:
        """The width of each tensor that has one row for each output, whole or for a shard."""
        shard = (shard or Shard(0)).resized(self.padded_in_features)
        if (spec := self.scheme.weight) is None:
            found = {"weight": shard.size}
        else:
            found = {"weight_packed": packed_width(shard.size, spec.element.bits)}
            if spec.group_dim == 0:
                found["weight_group"] = 1
            else:
                found |= dict.fromkeys(self._scale_suffixes(), shard.group_count(spec.group_size))
        if self.scheme.low_rank:
            found["low_rank_up"] = self.scheme.low_rank
        return found | {"added_bias": 1} if self.bias == "added" else found

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that go through vLLM's loader."""
        shapes = {suffix: (self.out_features, width) for suffix, width in self.row_widths().items()}
        return {**shapes, "bias": (self.out_features,)} if self.bias == "model" else dict(shapes)

    def extra_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that the plugin reads and slices itself."""
        scheme = self.scheme
        shapes: dict[str, tuple[int, ...]] = {}
        for side, spec in scheme.activations.items():
            if spec.stores_scale:
                shapes[f"{side}_scale"] = ()
            if spec.zero_point and not spec.dynamic:
                shapes[f"{side}_zero_point"] = ()
        for index, width in enumerate(widths(self.in_features, scheme.transforms)[:-1]):
            step = scheme.transforms[index]
            shape = (step.order, step.order) if isinstance(step, Rotation) else (width,)
            shapes[f"transform_{index}"] = shape
        if scheme.low_rank:
            shapes["low_rank_down"] = scheme.low_rank, self.padded_in_features
        if scheme.weight and scheme.weight.group_dim == 0:
            groups = Shard(self.out_features).group_count(scheme.weight.group_size)
            shapes |= dict.fromkeys(self._scale_suffixes(), (groups, self.padded_in_features))
        return shapes

    def dtype_of(self, suffix: str, model_dtype: str) -> str:
        spec = self.scheme.activations.get(suffix.partition("_")[0])
        wide = spec is not None and spec.float32_scale
        return "float32" if wide else _FIXED_DTYPES.get(suffix, model_dtype)

    def misshapen(self, suffix: str, found: tuple[int, ...]) -> RefusedError:
        needed = (self.row_shapes() | self.extra_shapes())[suffix]
        return RefusedError(
            f"{self.name}: {suffix} has shape {list(found)}, but {self.out_features} outputs and "
            f"{self.in_features} inputs with {self.scheme} need {list(needed)}. {DAMAGED}"
        )

    def mistyped(self, suffix: str, found: str, model_dtype: str) -> RefusedError:
        needed = self.dtype_of(suffix, model_dtype)
        return RefusedError(f"{self.name}: {suffix} is {found}, not {needed}. {DAMAGED}")

    def missing(self, suffix: str) -> RefusedError:
        return RefusedError(f"{self.name}: {suffix} is missing. {DAMAGED}")


@dataclass(frozen=True)
class AttentionLayer:
    """Quantized attention. Each operand is a layer without a weight, whose input is one head.

    It always has a query, a key and a value, and a softmax only if that is quantized.
    """

    name: str
    head_size: int
    operands: Mapping[Operand, Layer]

    @property
    def fits_fp8_cache(self) -> bool:
        """Whether keys and values are e4m3 with static scales, as vLLM's FP8 cache has them."""
        specs = self.operands["key"].scheme.input, self.operands["value"].scheme.input
        return all(
            spec
            and not spec.dynamic
            and spec.element in (FloatFormat(4, 3, 7, 448.0), FloatFormat(4, 3, 8, 240.0))
            for spec in specs
        )

    def __str__(self) -> str:
        def described(operand: Operand, scheme: Scheme) -> str:
            # A dynamic scale is for one head of one token.
            quantizer = str(scheme.input or "float").replace("per token", "per head")
            return " after ".join(map(str, (f"{operand} {quantizer}", *scheme.transforms)))

        return ", ".join(described(x, layer.scheme) for x, layer in self.operands.items())


def attention_layer(name: str, head_size: int, schemes: Mapping[Operand, Scheme]) -> AttentionLayer:
    for operand, scheme in schemes.items():
        spec, rotations = scheme.input, scheme.transforms[:1]
        is_plain = all(isinstance(x, Rotation) and not x.padded_width for x in rotations)
        if scheme != Scheme(input=spec, transforms=rotations) or not is_plain:
            raise FormatError(f"{name}.{operand} can have only a rotation and an input quantizer")
        if spec and spec.depends_on_batch:
            raise FormatError(f"{name}.{operand} cannot have a dynamic per-tensor scale")
        if operand == "softmax" and (rotations or not spec or spec.dynamic):
            raise FormatError(f"{name}.softmax needs a static quantizer, and nothing else")
    operands = {x: Layer(f"{name}.{x}", own, head_size, head_size) for x, own in schemes.items()}
    return AttentionLayer(name, head_size, operands)


def make_manifest(
    layers: list[Layer],
    dtype: str,
    model_type: str | None = None,
    attention: Sequence[AttentionLayer] = (),
) -> Manifest:
    ids: dict[Scheme, str] = {}
    entries = {
        layer.name: LayerEntry(
            scheme=ids.setdefault(layer.scheme, f"s{len(ids)}"),
            rows=layer.out_features,
            columns=layer.in_features,
            bias=layer.bias,
            kind=layer.kind,
        )
        for layer in layers
    }
    attention_entries = {
        each.name: {"head_size": each.head_size}
        | {x: ids.setdefault(own.scheme, f"s{len(ids)}") for x, own in each.operands.items()}
        for each in attention
    }
    schemes = {name: scheme for scheme, name in ids.items()}
    return Manifest.model_validate(
        {
            "format_version": _lowest_version(ids, bool(attention)),
            "dtype": dtype,
            "model_type": model_type,
            "schemes": schemes,
            "layers": entries,
            "attention": attention_entries or None,
        }
    )


def parse_manifest(config: Mapping[str, Any]) -> Manifest:
    version = config.get("format_version")
    if version not in FORMAT_VERSIONS:
        raise RefusedError(
            f"config.json: format_version is {version!r}, but this release of brevitas-vllm reads "
            f"up to {FORMAT_VERSIONS[-1]}. Upgrade brevitas-vllm, or export the model again."
        )
    try:
        return Manifest.model_validate(config)
    except ValidationError as error:
        raise RefusedError(
            f"config.json: {first_problem(error, 'quantization_config')}. If a newer brevitas-vllm "
            "wrote it, upgrade; otherwise export the model again."
        ) from None
