"""What the comparison of a model can afford: which rows, how many positions, how much memory."""

import math
import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..checkpoint.float_checkpoint import LARGE_MODEL
from ..engines.job import Scale
from ..lockstep.recordings.sampling import ROWS_PER_STEP, RowSampling
from ..lockstep.references.reference import Reference
from ..lockstep.sites.experts import experts_site
from ..lockstep.workloads import WORKLOADS
from ..lockstep.workloads.base import CPU_POSITIONS, Plan, Prompts, assumed_facts, long_length
from ..models.attention import attention_modules
from ..models.names import block_of, expands_latents, expert_of, in_tower, may_feed_attention
from ..utils.temporary_disk import check_room

# On a CPU, a recording of this many bytes takes minutes to make and to compare.
_CPU_RECORDING = 1 << 31
# The most positions, if the reference has every score in memory, and if it has only their mask.
_WITH_ALL_SCORES, _WITH_A_MASK = 1 << 12, 1 << 15
_DEVICE_CONTEXT = 1 << 31
# vLLM's largest graph has 512 tokens by default, and a value of 2 bytes is recorded about twice.
_GRAPH_BYTES_PER_COLUMN = 512 * 2 * 2


def is_large(reference: Reference) -> bool:
    # The model holds no weights for another method's experts.
    experts = (x.shape for x in reference.method_layers.values() if expert_of(x.name) is not None)
    shapes = (each.shape for each in reference.model.parameters())
    return sum(map(math.prod, (*shapes, *experts))) > LARGE_MODEL


def row_sampling(reference: Reference, seed: int) -> RowSampling:
    def is_whole(name: str) -> bool:
        """The rows of a head or a tower are not the step's tokens."""
        layer = reference.layers[name]
        in_head = layer.kind == "head" or "head." in name
        return in_head or in_tower(name) or layer.scheme.depends_on_batch

    by_batch = [name for name, x in reference.method_layers.items() if x.depends_on_batch]
    experts = (experts_site(block_of(name)) for name in by_batch if expert_of(name) is not None)
    modules = reference.model.named_modules()
    linear = {path for path, module in modules if isinstance(module, nn.Linear | Conv1D)}
    unrecorded = (path for path in linear - reference.modules.keys() if not in_tower(path))
    inside = tuple(f"{path}." for path in reference.modules)
    return RowSampling(
        seed,
        frozenset([*filter(is_whole, reference.layers), *by_batch, *experts]),
        frozenset(filter(may_feed_attention, reference.layers)),
        any(
            may_feed_attention(path) and not (expands_latents(path) or path.startswith(inside))
            for path in unrecorded
        ),
    )


def fewest_tokens(plan: Plan) -> int:
    """How many tokens the model runs, even if the cache answers every shared prefix."""
    prompts = sorted(request.tokens for request in plan.requests)
    shared = sum(len(commonprefix(pair)) for pair in pairwise(prompts))  # noqa: RUF071
    return sum(len(each.tokens) + each.max_tokens - 1 for each in plan.requests) - shared


def _values_per_token(reference: Reference, sampling: RowSampling | None) -> tuple[int, int]:
    """Those that are recorded at least: for every token, and besides for a kept one.

    Attention repeats the layers before it.
    """
    values = [0, 0]
    for name, layer in reference.layers.items():
        if layer.kind == "linear" and expert_of(name) is None and not in_tower(name):
            values[bool(sampling) and not may_feed_attention(name)] += 2 * layer.out_features
    return values[0], values[1]


def _values(reference: Reference, sampling: RowSampling | None, plan: Plan) -> int:
    tokens, draws = fewest_tokens(plan), sum(each.max_tokens for each in plan.requests)
    kept = min(tokens, ROWS_PER_STEP * max((r.max_tokens for r in plan.requests), default=0))
    of_all, of_kept = _values_per_token(reference, sampling)
    logits: int = draws * reference.model.config.get_text_config().vocab_size
    return logits + of_all * tokens + of_kept * kept


def _attended_positions(reference: Reference) -> float:
    """How far the reference can attend. Its mask, or all its scores, grow with the square."""
    config = reference.model.config.get_text_config()
    if reference.attention or not attention_modules(reference.model):
        return _WITH_ALL_SCORES
    has_mask = any(getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    return _WITH_A_MASK if has_mask or config._attn_implementation != "sdpa" else math.inf


def _memory_share(reference: Reference, device: torch.device) -> float:
    """The rest is for the reference's largest layer, and for the recorder's buffers in graphs."""
    layers = reference.layers
    weights = (
        x.in_features * x.out_features * (16 if x.scheme.weight else 4) for x in layers.values()
    )
    widths = (x.in_features + x.out_features for x in layers.values() if x.kind == "linear")
    needed = _DEVICE_CONTEXT + max(weights, default=0) + _GRAPH_BYTES_PER_COLUMN * sum(widths)
    free, total = torch.get_device_module(device).mem_get_info(device)
    # A large model has its layers spread over ranks, so the estimate must not take all.
    return float(max(free - needed, 0.75 * free) / total)


def affordable_scale(
    reference: Reference, sampling: RowSampling | None, device: torch.device, positions: int | None
) -> Scale:
    """`positions` is the user's own choice, if there is one."""
    token_bytes = max(1, _values_per_token(reference, sampling)[0]) * reference.model.dtype.itemsize
    if device.type == "cpu":
        most, share = min(CPU_POSITIONS, _CPU_RECORDING // token_bytes), 1.0
    else:
        # A recording is about twice the least that `token_bytes` counts, and gets half the disk.
        most = shutil.disk_usage(tempfile.gettempdir()).free // (4 * token_bytes)
        share = _memory_share(reference, device)
    most = max(long_length({}), int(min(most, _attended_positions(reference))))
    return Scale(positions or most, share)


def check_room_for(
    reference: Reference,
    sampling: RowSampling | None,
    workloads: Sequence[str],
    length: int | None,
    scale: Scale,
) -> None:
    """One workload is on disk at a time. `length` is any `max_model_len` that the user gave."""
    config = reference.model.config
    length = length or getattr(config.get_text_config(), "max_position_embeddings", None) or 2048
    prompts = Prompts(range(config.get_text_config().vocab_size), (), random.Random(0))
    facts = replace(assumed_facts(config, length, 1), positions=scale.positions)
    plans = (WORKLOADS[name].plan(prompts, facts) for name in workloads if name != "short")
    sizes = (_values(reference, sampling, plan) for plan in plans if isinstance(plan, Plan))
    needed = max(sizes, default=0) * reference.model.dtype.itemsize
    check_room(needed, "the recordings of the largest workload need at least")
