"""What a layer's name says about it, and how names change between layouts."""

import re
from collections.abc import Sequence

# Regular expressions with their replacements, applied in turn. None leaves the name out.
Rules = Sequence[tuple[str, str | None]]
# transformers saves the experts of some types under these older names.
EXPERTS_FROM_W123: Rules = [
    (rf"(\.experts\.\d+)\.{old}\.", rf"\1.{new}_proj.")
    for old, new in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
]
# The encoders, and then what projects their features into the text model.
_TOWER = re.compile(
    r"\.(visual|(vision|audio)_\w+|embed_(vision|audio)|qformer"
    r"|(multi_modal_)?projector|connector|merger|resampler_model|language_projection)\."
)
_FEED_FORWARD = re.compile(
    r"\.(\w*mlp|\w*moe|feed_forward|ffn|\w*experts?|fc[12]|(up|down)_proj)\."
)
_AFTER_ATTENTION = ".o_proj", ".out_proj", ".dense", ".c_proj", ".wo"
# Sibling layers that vLLM's models fuse into one, from their `packed_modules_mapping`.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
)


def rename(name: str, rules: Rules) -> str | None:
    """`name` is a module's or a tensor's. Rules see it with a dot at each end."""
    dotted = f".{name}."
    for pattern, replacement in rules:
        if replacement is not None:
            dotted = re.sub(pattern, replacement, dotted, count=1)
        elif re.search(pattern, dotted):
            return None
    return dotted[1:-1]


def swaps(pairs: dict[str, str]) -> Rules:
    """Rules that replace whole parts of a name."""
    return [(re.escape(f".{old}."), f".{new}.") for old, new in pairs.items()]


def block_of(name: str) -> int:
    """The number of a layer's decoder block. Layers outside the blocks count as the first's."""
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else 0


def expert_of(name: str) -> int | None:
    number = re.search(r"\.experts\.(\d+)\.", name)
    return int(number[1]) if number else None


def with_all_experts(name: str) -> str:
    """For a layer of an expert, the pattern for all experts of its block. Other names stay."""
    return re.sub(r"(\.experts)\.\d+\..*", r"\1.*", name)


def fused_with(name: str) -> str:
    """The first of the layers that vLLM fuses with this one, which may be the layer itself."""
    parent, _, own = name.rpartition(".")
    return next((f"{parent}.{names[0]}" for names in _FUSED if own in names), name)


def in_tower(name: str) -> bool:
    """Whether the layer works on images or audio, and not on the tokens of a request."""
    return bool(_TOWER.search(f".{name}."))


def names_mtp(name: str) -> bool:
    """Whether it says that it is for multi-token prediction, which only speculation uses."""
    return any(part.startswith("mtp") for part in name.split("."))


def in_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", f".{name}."))


def is_feed_forward(name: str) -> bool:
    """Whether this module is a block's MLP or its experts, or is a part of those."""
    return bool(_FEED_FORWARD.search(f".{name}."))


def may_feed_attention(name: str) -> bool:
    """Whether attention or a recurrent scan may read this layer's output, in every row."""
    return in_block(name) and not (is_feed_forward(name) or name.endswith(_AFTER_ATTENTION))


def is_norm(module: object) -> bool:
    """A back end may put its own subclass in the place of each of vLLM's classes."""
    return any(each.__name__.endswith("Norm") for each in type(module).__mro__)


def holds_state(name: str) -> bool:
    """Whether this is the causal convolution, of which each recurrent layer has one."""
    return name.endswith((".conv1d", ".conv.conv")) and not in_tower(name)


def expands_latents(name: str) -> bool:
    """Whether this is the layer of MLA whose weight vLLM folds into attention when it decodes."""
    return name.endswith(".kv_b_proj")
