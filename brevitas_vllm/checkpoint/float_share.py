"""How much of a checkpoint is quantized, and why the rest is in float.

It needs only the headers and the manifest, so it imports no torch.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..models.names import expert_of, in_tower
from ..utils.folding import folded
from ..utils.text import printable
from .headers import CheckpointHeaders
from .schema import Kind

_EXAMPLES = 2
_HEAD = (
    r"(^|\.)(lm_head(\.decoder)?|embed_out)\.weight$"
    r"|^(transformer\.)?(output|output_layer|output_projection|head)\.weight$"
)
# A `patch_embedding` is a convolution or a linear layer.
_EMBEDDING = (
    r"(^|\.)(?!patch_)(embed_(tokens\w*|positions|in)|w[tp]e|\w*embeddings?|\w+_embed)\.weight$"
)
_CONVOLUTION = r"(^|\.)(?=\w*conv)\w+\.weight$"
_STATE = r"\.(A_log|D|dt_bias|time_(decay|first|mix_\w+))$"
# Some norms have a row for each head, and the bias of fused experts has one for each expert.
_VECTOR = r"(bias|norm(\.weight|\.scale)?)$"
_FUSED_EXPERTS = r"experts\.|\.(input|output)_linear\."


@dataclass(frozen=True)
class FloatTensor:
    name: str
    shape: tuple[int, ...]
    # Set only for the weight of a layer that the manifest lists.
    kind: Kind | None = None
    in_router: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def named(self, pattern: str) -> bool:
        return re.search(pattern, self.name) is not None


@dataclass(frozen=True)
class Reason:
    text: str
    applies: Callable[[FloatTensor], bool]


# A tensor gets the first reason that applies. The keys are public, through `inspect --json`.
REASONS = {
    "embedding": Reason(
        "Embeddings, which are usually left in float",
        lambda x: x.ndim == 2 and not x.kind and x.named(_EMBEDDING),
    ),
    "head": Reason(
        "The head, which is usually left in float",
        lambda x: x.kind == "head" or (not x.kind and x.named(_HEAD)),
    ),
    # A tied head has no tensor of its own.
    "tied_head": Reason("The head, which shares the embedding's weight", lambda _: False),
    "no_weight_quantizer": Reason(
        "Layers that Brevitas changed, but gave no weight quantizer", lambda x: bool(x.kind)
    ),
    "tower": Reason(
        "A vision or audio tower, which is usually left in float", lambda x: in_tower(x.name)
    ),
    "router": Reason("Routers, which vLLM computes in float", lambda x: x.in_router),
    "recurrent": Reason(
        "Convolutions and recurrent state parameters, which are not linear layers",
        lambda x: x.named(_STATE) or (x.ndim > 2 and x.named(_CONVOLUTION)),
    ),
    "vector": Reason(
        "Norms, biases and other vectors, which are not weights of linear layers",
        lambda x: x.ndim < 2 or x.named(_VECTOR),
    ),
    "fused_experts": Reason(
        "Fused experts, which Brevitas cannot see because `prepare` did not split them",
        lambda x: x.ndim == 3 and x.named(_FUSED_EXPERTS),
    ),
    "experts": Reason(
        "Experts that Brevitas did not quantize; it sees fused ones only after `prepare`",
        lambda x: expert_of(x.name) is not None,
    ),
    "linear": Reason(
        "Linear layers that Brevitas did not quantize",
        lambda x: x.ndim == 2 and x.name.endswith(".weight"),
    ),
    "other": Reason("Other tensors, which are not weights of linear layers", lambda _: True),
}


@dataclass(frozen=True)
class FloatShare:
    """`quantized` counts weights. `groups` has all other parameters, by the keys of `REASONS`."""

    quantized: int
    groups: Mapping[str, tuple[FloatTensor, ...]]

    def size(self, reason: str) -> int:
        return sum(tensor.size for tensor in self.groups[reason])

    @property
    def parameters(self) -> int:
        return self.quantized + sum(map(self.size, self.groups))

    def share(self, size: int) -> float:
        return size / (self.parameters or 1)

    def unusual(self) -> list[FloatTensor]:
        """The matrices and larger tensors in float, other than those that usually are."""
        usual = "embedding", "head", "tower"
        groups = (group for key, group in self.groups.items() if key not in usual)
        return [tensor for group in groups for tensor in group if tensor.ndim > 1]

    def to_json(self) -> dict[str, Any]:
        return {
            "quantized_parameters": self.quantized,
            "quantized_share": self.share(self.quantized),
            "float_reasons": {
                key: {
                    "reason": REASONS[key].text,
                    "parameters": self.size(key),
                    "share": self.share(self.size(key)),
                    "tensors": [tensor.name for tensor in group],
                }
                for key, group in self.groups.items()
            },
        }

    def lines(self) -> Iterator[str]:
        quantized = _percent(self.share(self.quantized))
        rest = " The rest are in float:" * bool(self.groups)
        yield f"{quantized} of the {self.parameters:,} parameters are quantized.{rest}"
        for key, group in self.groups.items():
            share = _percent(self.share(self.size(key))) if group else ""
            yield f"{share:>8}  {REASONS[key].text}"
            yield from (" " * 12 + printable(example, keep="") for example in _examples(group))


def _percent(share: float) -> str:
    """Rounding must not turn a little into none, or most into all."""
    text = f"{share:.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < share < 1 else text


def _examples(group: tuple[FloatTensor, ...]) -> Iterator[str]:
    """The folded names that cover the most parameters, and a count of the tensors left out."""
    sizes = {tensor.name: tensor.size for tensor in group}
    ranked = sorted(folded(sizes).items(), key=lambda pair: -sum(sizes[name] for name in pair[1]))
    more = sum(len(names) for _, names in ranked[_EXAMPLES:])
    for place, (example, _) in enumerate(ranked[:_EXAMPLES], 1):
        yield f"{example}, and {more:,} more" if more and place == _EXAMPLES else example


def _float_tensors(checkpoint: CheckpointHeaders) -> Iterator[FloatTensor]:
    # A dense MLP can have a `gate` too, so only the one beside experts is a router.
    blocks = {name.partition(".experts.")[0] for name in checkpoint.headers if ".experts." in name}
    for name in checkpoint.float_names():
        in_router = ".router." in name or name.partition(".gate.")[0] in blocks
        yield FloatTensor(name, checkpoint.headers[name].shape, in_router=in_router)
    for name, layer in checkpoint.layers.items():
        if layer.scheme.weight is None:
            yield FloatTensor(f"{name}.weight", (layer.out_features, layer.in_features), layer.kind)
        if layer.bias == "model":
            yield FloatTensor(f"{name}.bias", (layer.out_features,))


def float_share(checkpoint: CheckpointHeaders) -> FloatShare:
    """Counts the float model's parameters, so not scales or anything else that Brevitas added."""
    found: dict[str, list[FloatTensor]] = {key: [] for key in REASONS}
    for tensor in _float_tensors(checkpoint):
        found[next(key for key, reason in REASONS.items() if reason.applies(tensor))].append(tensor)
    tied = checkpoint.config.get("tie_word_embeddings")
    groups = {key: tuple(own) for key, own in found.items() if own or (tied and key == "tied_head")}
    layers = (layer for layer in checkpoint.layers.values() if layer.scheme.weight)
    return FloatShare(sum(layer.out_features * layer.in_features for layer in layers), groups)
