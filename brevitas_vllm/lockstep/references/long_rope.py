"""LongRoPE, as in Phi-3: vLLM and transformers choose between its two sets of factors differently.

transformers takes the long ones for a sequence beyond the original length. vLLM takes them for
every sequence if `max_model_len` is beyond it, so that no cached key goes out of date.
"""

from dataclasses import replace

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .reference import Reference

_DIFFERENCE = (
    ". Like this engine, and unlike transformers, it uses LongRoPE's long factors throughout"
)


def with_long_rope(reference: Reference, max_model_len: int) -> Reference:
    """The reference with the factors that an engine of this length uses."""
    config = reference.model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope" and (
        max_model_len > rope["original_max_position_embeddings"]
    )
    if not is_long or reference.description.endswith(_DIFFERENCE):
        return reference
    frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=max_model_len)
    names = (name for name, _ in reference.model.named_buffers() if name.endswith("inv_freq"))
    buffers = {**reference.buffers, **dict.fromkeys(names, frequencies)}
    return replace(reference, description=reference.description + _DIFFERENCE, buffers=buffers)
