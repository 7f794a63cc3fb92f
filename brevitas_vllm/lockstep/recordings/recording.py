"""What one rank of an engine computed in one workload."""

from dataclasses import dataclass, field
from typing import Any

from .sampling import Sample
from .spill import MappedFile


@dataclass(frozen=True)
class ScheduledTokens:
    """The consecutive tokens of one request that vLLM's scheduler put into a step."""

    request_id: str
    start: int  # the position of the first of them in the request
    count: int
    drafts: int = 0  # how many of the last ones are drafts of speculative decoding
    new_blocks: tuple[int, ...] = ()  # the cache blocks that the request got for this step
    # Those of them that hold one recurrent layer's state. After a cache hit, the first is the hit.
    # The stages of a pipeline have different layers, and so differ in this.
    state_blocks: tuple[int, ...] = field(default=(), compare=False)


@dataclass
class Step:
    """One forward pass over a batch."""

    # This says which request and position each row of the batch is, in the order of the rows.
    scheduled: list[ScheduledTokens] = field(default_factory=list)
    # By the site's name, in the order in which they ran. Each kind of site has its own class.
    calls: dict[str, Any] = field(default_factory=dict)
    # In a large model, for each call of which only some rows were kept.
    samples: dict[str, Sample] = field(default_factory=dict)
    # What the model was given, if this rank saw it. These check `scheduled`, and give the drafts.
    input_ids: list[int] | None = None
    positions: list[int] | None = None
    # By the row's index in the step, the logits that were computed to score a prompt, as one row.
    prompt_logits: dict[int, Any] = field(default_factory=dict)


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    # The kernel of each layer that a quantization method holds on this rank, and their total size.
    kernels: dict[str, str] = field(default_factory=dict)
    weight_bytes: int = 0
    attention_layers: int = 0  # of vLLM's own class, whether or not their calls were seen
    # For each norm of the residual stream, some small inputs and what it made of them.
    probes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    file: MappedFile | None = None  # where the calls' tensors are, unless they are in memory
