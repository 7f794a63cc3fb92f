"""The machine: what it is, what it can do at best, and how to time a call on it."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor, nn

from brevitas_vllm.utils.packages import installed

from .cases import DEVICE, DTYPE

# Timed calls cycle through this many bytes of weights, which is several times the cache that one
# server core, or a GPU, can fill.
ROTATED_BYTES = 1 << 28
# A launch takes longer than a small kernel, so a GPU replays this many calls as a CUDA graph.
CALLS = 16 if DEVICE.type == "cuda" else 1
FLOATS = {"bf16": DTYPE} if DEVICE.type != "cpu" else {"bf16": DTYPE, "fp32": torch.float32}


def hardware() -> str:
    if DEVICE.type != "cpu":
        name = torch.get_device_module(DEVICE).get_device_name()
    else:
        # Include the family and model numbers: virtual machines give several generations one name.
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
        parts = re.findall(
            r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", text, re.MULTILINE
        )
        name = " ".join([*reversed(parts), torch.backends.cpu.get_cpu_capability()])
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def versions() -> dict[str, str | None]:
    found = {name: installed(name) for name in ("brevitas-vllm", "vllm", "torch", "triton")}
    if found["brevitas-vllm"] is None:  # a checkout that is not installed
        project = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
        found["brevitas-vllm"] = re.findall(r'^version = "(.*)"', project, re.MULTILINE)[0]
    return found


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def finished(
    call: Callable[[], object], calls: int = CALLS, *, in_a_graph: bool = True
) -> Callable[[], object]:
    """A function that makes this many calls, and returns when the device has done them."""

    def repeated() -> None:
        for _ in range(calls):
            call()

    if DEVICE.type == "cpu":
        return repeated
    if DEVICE.type != "cuda" or not in_a_graph:
        return lambda: (repeated(), torch.accelerator.synchronize())
    call()  # compile first, because a CUDA graph cannot capture compilation
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeated()
    # The default argument keeps the weights alive, because the graph has only their addresses.
    return lambda _=call: (graph.replay(), torch.cuda.synchronize())


def size_of(layer: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))


def in_turn(copies: Sequence[nn.Module]) -> Callable[..., Tensor]:
    cycled = cycle(copies)
    return lambda *arguments: next(cycled)(*arguments)


def out_of_cache(build: Callable[[], nn.Module]) -> tuple[Callable[..., Tensor], int]:
    """Calls copies of a layer in turn, so that each reads from memory. Also gives one's bytes."""
    size = size_of(first := build())
    return in_turn([first, *(build() for _ in range(ROTATED_BYTES // size))]), size


def best_seconds(call: Callable[[], object], rounds: int = 3) -> float:
    timed = finished(call)
    return min(seconds(timed) for _ in range(rounds)) / CALLS


def fastest_float(call_in: Callable[[str], Callable[[], object]]) -> str:
    """The key of `FLOATS` for which `call_in` gives the fastest call."""
    return min(FLOATS, key=lambda name: best_seconds(call_in(name), 2))


@cache
def bandwidth() -> float:
    """Bytes read in a second, by the faster of two of torch's own loops."""
    values = torch.ones(1 << 14, 1 << 12, device=DEVICE)
    reads = values.sum, lambda: values @ values[0]
    return values.nbytes / min(best_seconds(read, 5) for read in reads)


@cache
def peak_products() -> float:
    """Multiply-adds in a second, by torch's fastest float matmul."""
    size = 768 if DEVICE.type == "cpu" else 8192
    squares = (torch.randn(size, size, device=DEVICE).to(dtype) for dtype in FLOATS.values())
    return size**3 / min(best_seconds(lambda square=square: square @ square) for square in squares)
