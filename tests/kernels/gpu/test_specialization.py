"""Triton compiles a binary for each kind of argument. Each that can serve must have been probed."""

import inspect
from dataclasses import replace

import pytest
import torch

from brevitas_vllm.kernels.base import Grouping
from brevitas_vllm.kernels.gpu import launch, programs
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.probe import matmul_fault, quantizer_fault, rotation_fault
from brevitas_vllm.kernels.synthetic import routing_of
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation
from tests.support.kernels.layers import A8, CASES, MXFP4, NVFP4, UA8, Layer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOKENS = 1, 2, 16, 17, 48, 64, 65, 80, 400


def binary_of(program, arguments):
    """By Triton's rules: an integer may be 1 or a multiple of 16, and so may an address."""
    function = getattr(programs, program)
    free = getattr(function, "kwargs", vars(function))["do_not_specialize"]
    parameters = inspect.signature(function.fn).parameters

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if name not in parameters or parameters[name].annotation is not inspect.Parameter.empty:
            return value
        is_special = type(value) is int and name not in free
        return (value == 1, value % 16 == 0) if is_special else type(value)

    return program, *((name, kind(name, value)) for name, value in arguments.items())


@pytest.fixture
def unprobed(monkeypatch):
    """Runs a probe, and returns a set that gets each later launch of another binary."""

    def after(probe, *arguments):
        probed, others, run = set(), set(), launch.launch

        def probing(program, grid, given):
            probed.add(binary_of(program, given))
            run(program, grid, given)

        monkeypatch.setattr(launch, "launch", probing)
        assert probe(*arguments) is None
        monkeypatch.setattr(
            launch, "launch", lambda p, _, a: others.update({binary_of(p, a)} - probed)
        )
        return others

    return after


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize(("kind", "name"), [(TritonScaled, "w8a8"), (TritonDecode, "w4a16-ragged")])
def test_a_matmul(unprobed, kind, name):
    layer = Layer((kind,), replace(CASES[name], shard=Shard(64)), torch.bfloat16, 32)
    others, bias = unprobed(matmul_fault, kind, layer.packed, layer.case.input), layer.weight[:, 0]
    for x in map(layer.random_input, TOKENS):
        moved = replace(x, scale=misaligned(x.scale)) if layer.case.input else misaligned(x)
        layer.kernels[0](x, None)
        layer.kernels[0](moved, misaligned(bias))
    assert others == set()


def test_grouped_experts(unprobed):
    case = replace(CASES["w4a16-ragged"], shard=Shard(64))
    layer = Layer((TritonDecode,), case, torch.bfloat16, 5 * 32)
    others = unprobed(matmul_fault, TritonDecode, layer.packed, None, Grouping(5, 2))
    for tokens in TOKENS:
        routing = routing_of(torch.arange(2 * tokens) % 5, 5, layer.weight.device)
        layer.kernels[0](layer.random_input(tokens), None, routing)
    assert others == set()


@pytest.mark.parametrize("spec", [A8, MXFP4, UA8, replace(A8, granularity="tensor")], ids=str)
def test_a_quantizer(unprobed, spec):
    x = torch.ones(max(TOKENS), 64, dtype=torch.bfloat16)
    others = unprobed(quantizer_fault, TritonQuantizer, spec, Shard(64), x.dtype, x.device)
    for tokens in TOKENS:
        TritonQuantizer(spec, Shard(64), None)(misaligned(x[:tokens]), None, None)
    assert others == set()


def test_one_binary_takes_every_global_scale(unprobed):
    x = torch.ones(max(TOKENS), 64, dtype=torch.bfloat16)
    others = unprobed(quantizer_fault, TritonQuantizer, NVFP4, Shard(64), x.dtype, x.device)
    for tokens in TOKENS:
        for scale in x.new_tensor(0.3 * tokens), misaligned(x[:tokens, :1]):
            TritonQuantizer(NVFP4, Shard(64), None)(x[:tokens], scale, None)
    assert others == set()


def test_a_rotation(unprobed):
    x = torch.ones(max(TOKENS), 96, dtype=torch.bfloat16)
    others = unprobed(rotation_fault, TritonHadamard, Rotation(32), x[:1, :1], 96)
    for tokens in TOKENS:
        TritonHadamard(Rotation(32), x[:1, :1])(misaligned(x[:tokens]))
    assert others == set()
