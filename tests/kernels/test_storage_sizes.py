"""On a simulated ROCm, each binary that large storage gets has been probed.

Triton's own back end for AMD says how it specializes each pointer. Nothing is compiled or run.
"""

from collections import defaultdict

import pytest
import torch
from triton.backends.amd.compiler import HIPBackend

from brevitas_vllm.kernels import choice, gpu
from brevitas_vllm.kernels.gpu import launch


@pytest.fixture
def launched(monkeypatch):
    """For each launch, whether Triton takes each of its pointers for one to small storage."""
    launched = []

    def program(**arguments):
        tensors = filter(torch.is_tensor, arguments.values())
        launched.append(tuple("S" in HIPBackend.get_tensor_specialization(x) for x in tensors))

    programs = type("Programs", (), {"copy": defaultdict(lambda: program)})
    monkeypatch.setattr(gpu, "programs", programs, raising=False)
    monkeypatch.setattr(choice, "_faults", {})
    return launched


def copy(source, target):
    launch.launch("copy", (1,), {"source_at": source, "target_at": target, "count": 1})


SMALL = torch.zeros(1)


def test_on_rocm_a_probe_launches_each_binary_that_serving_can(launched, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choice.is_sound("copy", None, "a test", lambda: copy(SMALL, SMALL))
    probed = set(launched)
    launched.clear()
    large = torch.empty(1 << 29, device="meta")[:1]
    for operands in (SMALL, SMALL), (large, SMALL), (SMALL, large), (large, large):
        copy(*operands)
    assert set(launched) == probed == {(True, True), (False, False)}


def test_on_rocm_a_kernel_that_is_wrong_only_for_large_storage_fails(launched, monkeypatch):
    def probe():
        copy(SMALL, SMALL)
        return None if all(launched[-1]) else "it is wrong"

    assert choice.is_sound("copy", "on CUDA", "a test", probe)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not choice.is_sound("copy", "on ROCm", "a test", probe)
