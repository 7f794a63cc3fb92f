"""Which rows of a model are recorded, and the temporary disk that they take."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..checkpoint.float_checkpoint import LARGE_MODEL
from ..lockstep.recordings.sampling import ROWS_PER_STEP, RowSampling
from ..lockstep.references.reference import Reference
from ..lockstep.workloads import WORKLOADS
from ..lockstep.workloads.base import Plan, Prompts, assumed_facts
from ..models.names import expands_latents, expert_of, in_tower, may_feed_attention
from ..utils.temporary_disk import check_room


def is_large(reference: Reference) -> bool:
    return sum(each.numel() for each in reference.model.parameters()) > LARGE_MODEL


def row_sampling(reference: Reference, seed: int) -> RowSampling:
    def is_whole(name: str) -> bool:
        """The rows of a head or a tower are not the step's tokens."""
        layer = reference.layers[name]
        in_head = layer.kind == "head" or "head." in name
        return in_head or in_tower(name) or layer.scheme.depends_on_batch

    modules = reference.model.named_modules()
    linear = {path for path, module in modules if isinstance(module, nn.Linear | Conv1D)}
    unrecorded = (path for path in linear - reference.modules.keys() if not in_tower(path))
    inside = tuple(f"{path}." for path in reference.modules)
    return RowSampling(
        seed,
        frozenset(filter(is_whole, reference.layers)),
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


def _values(reference: Reference, sampling: RowSampling | None, plan: Plan) -> Iterator[int]:
    """Those that each layer's recording has at least. Attention repeats the layers before it."""
    tokens, draws = fewest_tokens(plan), sum(each.max_tokens for each in plan.requests)
    kept = min(tokens, ROWS_PER_STEP * max((r.max_tokens for r in plan.requests), default=0))
    yield draws * reference.model.config.get_text_config().vocab_size
    for name, layer in reference.layers.items():
        if layer.kind == "linear" and expert_of(name) is None and not in_tower(name):
            is_whole = sampling is None or may_feed_attention(name)
            yield 2 * layer.out_features * (tokens if is_whole else kept)


def check_room_for(
    reference: Reference, sampling: RowSampling | None, workloads: Sequence[str], length: int | None
) -> None:
    """One workload is on disk at a time. `length` is any `max_model_len` that the user gave."""
    config = reference.model.config
    length = length or getattr(config.get_text_config(), "max_position_embeddings", None) or 2048
    prompts = Prompts(range(config.get_text_config().vocab_size), (), random.Random(0))
    facts = assumed_facts(config, length, 1)
    plans = (WORKLOADS[name].plan(prompts, facts) for name in workloads if name != "short")
    sizes = (sum(_values(reference, sampling, plan)) for plan in plans if isinstance(plan, Plan))
    needed = max(sizes, default=0) * reference.model.dtype.itemsize
    check_room(needed, "the recordings of the largest workload need at least")
