"""Times the kernels that have passed the probe for a layer, and picks the fastest."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..numerics.specs import ActivationSpec
from ..numerics.tensors import PackedWeight, Quantized
from ..utils.packages import installed
from . import synthetic
from .base import SIZE_CLASSES, Grouping, Kernel, Routing, size_class

# For each kernel, its seconds in each size class.
Times = Mapping[type[Kernel], Sequence[float]]
Json = TypeVar("Json")
_logger = logging.getLogger("vllm.brevitas")
_PAIRS_PER_EXPERT = 1, 32, 128
_PACKAGES = "brevitas-vllm", "torch", "triton", "vllm"


class BySizeClass(nn.Module):
    """Takes the place of a kernel, where several that share one weight each win a size class."""

    def __init__(
        self, kinds: Sequence[type[Kernel]], weight: PackedWeight, spec: ActivationSpec | None
    ) -> None:
        super().__init__()
        weight = replace(weight, packed=weight.packed.contiguous())
        built = {kind: kind(weight, spec) for kind in kinds}
        self.kernels = nn.ModuleList(built[kind] for kind in kinds)
        self.name = "/".join(kind.name for kind in kinds)
        self.takes_codes = all(kind.takes_codes for kind in kinds)

    def forward(self, x: Quantized, bias: Tensor | None, *routing: Routing) -> Tensor:
        tokens = routing[0].pairs // routing[0].experts if routing else len(x.codes)
        output: Tensor = self.kernels[size_class(tokens)](x, bias, *routing)
        return output


@cache
def _capture_stream(device: torch.device) -> Any:
    """There is only one, since vLLM keeps a workspace of Marlin's for each stream."""
    streams: Any = torch.cuda
    return streams.Stream(device)


def _captured(call: Callable[[], object], device: torch.device) -> Any:
    """`torch.cuda.graph` would also collect garbage and empty the allocator's cache each time."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        # Neither compiling nor making a workspace may happen during the capture.
        call()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            call()
        finally:
            graph.capture_end()
    return graph


def seconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench

        # Serving replays graphs, in which the Python around a kernel costs nothing. `do_bench`
        # clears the L2 cache before each replay, as a model's other layers would.
        replay = _captured(call, device).replay
        return float(do_bench(replay, warmup=2, rep=10, return_mode="median")) / 1000
    from torch.utils.benchmark import Timer

    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.02).median


def _batches(grouping: Grouping | None) -> Sequence[int]:
    """For experts, the size class is that of the pairs that one of them has on average."""
    if grouping is None:
        return SIZE_CLASSES
    tokens_per_pair_each = grouping.experts / grouping.top_k
    return [math.ceil(pairs * tokens_per_pair_each) for pairs in _PAIRS_PER_EXPERT]


@torch.no_grad()
def _measure(
    kind: type[Kernel], weight: PackedWeight, spec: ActivationSpec | None, grouping: Grouping | None
) -> list[float]:
    kernel, device, times = kind(weight, spec), weight.packed.device, []
    row = synthetic.input_rows(weight.shard.size, weight.scale.dtype, device)[2]
    for tokens in _batches(grouping):
        x = synthetic.operand(row.repeat(tokens, 1), spec, weight.shard, kind.takes_codes)
        if isinstance(x, Quantized) and not kind.takes_codes:
            x = replace(x, values=x.dequantize())
        routing = []
        if grouping:
            ids = torch.arange(tokens * grouping.top_k, device="cpu") % grouping.experts
            routing = [synthetic.routing_of(ids, grouping.experts, device)]
        times.append(seconds(partial(kernel, x, None, *routing), device))
    return times


def _saved_times(kinds: Sequence[type[Kernel]], file: Path | None) -> list[list[float]] | None:
    # A file that is missing, or that another rank is still writing, only costs a new timing.
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(file.read_bytes()) if file else {}
        return [
            [float(saved[kind.__name__][at]) for at in range(len(SIZE_CLASSES))] for kind in kinds
        ]
    return None


def of_the_first_rank(key: str, own: Json) -> Json:
    """The value of whichever rank of the engine had one for this key first.

    It goes through the process group's store, in one atomic step that waits for no other rank. A
    collective would not do, since stages and experts differ in their layers, and a reload may fail.
    """
    if not torch.distributed.is_initialized():
        return own
    world: Any = torch.distributed.group.WORLD
    first: Json = json.loads(
        world.get_group_store().compare_set(f"brevitas/{key}", "", json.dumps(own))
    )
    return first


def key_of(
    kinds: Sequence[type[Kernel]],
    weight: PackedWeight,
    spec: ActivationSpec | None,
    grouping: Grouping | None,
) -> str:
    """It is the same on every rank and in every engine, for these kernels and such a matmul."""
    device, names = weight.packed.device, [kind.__name__ for kind in kinds]
    hardware = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    versions = [installed(name) for name in _PACKAGES]
    shape = len(weight.packed), weight.shard.size
    case = hardware, versions, names, weight.spec, shape, weight.scale.dtype, spec, grouping
    return hashlib.sha256(repr(case).encode()).hexdigest()[:32]


def times_of(
    kinds: Sequence[type[Kernel]],
    weight: PackedWeight,
    spec: ActivationSpec | None,
    grouping: Grouping | None,
    folder: Path | None,
) -> Times:
    """All ranks get the same times. They are kept in `folder`, so that later engines do too."""

    def measured(kind: type[Kernel]) -> list[float]:
        # A kernel loses if it runs out of memory, or if a graph cannot capture it.
        try:
            return _measure(kind, weight, spec, grouping)
        except RuntimeError as error:
            _logger.warning("%s could not be timed, and is not chosen: %s", kind.__name__, error)
        return [math.inf] * len(SIZE_CLASSES)

    key, names = key_of(kinds, weight, spec, grouping), [kind.__name__ for kind in kinds]
    file = folder / f"{key}.json" if folder else None
    saved = _saved_times(kinds, file)
    times = of_the_first_rank(key, saved or [measured(kind) for kind in kinds])
    # After a failure nothing is kept, since the next engine may have more memory to spare.
    if file and times != saved and all(math.isfinite(own[0]) for own in times):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(dict(zip(names, times, strict=True))))
    return dict(zip(kinds, times, strict=True))


def fastest(times: Times) -> tuple[type[Kernel], ...]:
    """A kernel for each size class, such that the product of their times is the lowest.

    A layer keeps one copy of its weight, so only kernels that keep its layout can be mixed.
    """
    classes = range(len(SIZE_CLASSES))
    options = [(kind,) * len(classes) for kind in times]
    if sharing := [kind for kind in times if kind.keeps_layout]:
        options.append(tuple(min(sharing, key=lambda kind: times[kind][at]) for at in classes))
    return min(options, key=lambda kinds: math.prod(times[kinds[at]][at] for at in classes))


def describe(times: Times, chosen: Sequence[type[Kernel]]) -> str:
    def joined(items: Iterable[object]) -> str:
        return "/".join(map(str, items))

    each = (f"{k.__name__} {joined(f'{t * 1e6:.1f}' for t in own)}" for k, own in times.items())
    names = joined(kind.__name__ for kind in (chosen if len(set(chosen)) > 1 else chosen[:1]))
    return f"using {names}. Microseconds by size class: {', '.join(each)}"
