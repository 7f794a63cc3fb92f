"""vLLM's GPU code without a GPU: its platforms, told of a device, and its Triton kernels."""

import json
import re
import subprocess
import sys

import pytest
import torch

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.quantize.apply import apply_preset
from brevitas_vllm.quantize.presets import PRESETS
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_conformance.cases import METHODS, cases_for
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import tiny_model
from tests.support import ROOT
from tests.support.scripts import with_attention

MLA_IN_FLOAT32 = {
    f"control-deepseek_{case}" for case in ("v2-fp32-tp2", "v2-fp32-tp2_workloads", "v3-fp32-tp2")
}
# The platform, and the cases that it has no back end for.
EXPECTED = {
    **dict.fromkeys(("A100", "H100", "B200"), ("NonNvmlCudaPlatform", MLA_IN_FLOAT32)),
    # MLA's prefill needs AITER or flash-attn there, and vLLM's CUDA wheel brings neither.
    "MI300X": ("RocmPlatform", {*MLA_IN_FLOAT32, "control-deepseek_v2-bf16-tp2_real_heads"}),
}
# For a linear layer and for experts, on each of those GPUs in turn.
MARLIN, MARLIN_MX = "MarlinLinearKernel MarlinExperts", "MarlinMx MarlinExperts"
DECODE, SCALED = "TritonDecode TritonDecode", "TritonScaled TritonScaled"
CUTLASS, FUSED_MOE = "Cutlass FusedMoe", "TritonScaled FusedMoe"
KERNELS = {
    "w4a16": (MARLIN, MARLIN, MARLIN, DECODE),
    "w8a16": (MARLIN, "MacheteLinearKernel MarlinExperts", MARLIN, DECODE),
    "w8a8": (CUTLASS, CUTLASS, FUSED_MOE, FUSED_MOE),
    "fp8": (DECODE, FUSED_MOE, CUTLASS, SCALED),
    "mxfp4": (MARLIN_MX, MARLIN_MX, MARLIN_MX, DECODE),
    "mxfp8": (MARLIN_MX, MARLIN_MX, MARLIN_MX, DECODE),
    "w8a8-asym": ("Cutlass TritonScaled", "Cutlass TritonScaled", SCALED, SCALED),
}
# The query heads, KV heads and head size of Gemma 2 27B and Qwen2.5 7B, which two ranks share.
HEADS = {"fp8-kv-gemma": (32, 16, 128), "fp8-kv-qwen": (28, 4, 128)}
FP8_CACHES = {
    "A100": (["FLASH_ATTN"], ["auto"]),
    **dict.fromkeys(("H100", "B200"), (["TRITON_ATTN"], ["fp8_e4m3"])),
    "MI300X": (["ROCM_ATTN"], ["fp8_e4m3"]),
}
REJECTED = {"H100": [r"Machete.* one-hot inputs", r"Cutlass.* worst case error"]}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("out"),
        tiny_model("mixtral", torch.bfloat16, 1, 0, True),
    )
    export(apply_preset(prepare(model), "w8a8"), folder / "quantized")
    # Triton's interpreter has no bfloat16.
    for name, (queries, keys, size) in HEADS.items():
        heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}
        shape = {"blocks": 1, "real_heads": True, "hidden_size": 2 * queries, **heads}
        export(with_attention("qwen2", "kv-fp8", torch.float16, **shape), folder / name)
    return list(folder.iterdir())


@pytest.mark.parametrize("gpu", EXPECTED)
@pytest.mark.full(but=["H100"])
def test_back_ends_and_our_imitations_of_kernels_on_a_simulated_gpu(quantized, gpu):
    command = [sys.executable, "-m", "tests.support.simulated.gpus", gpu, *quantized]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    platform, cases, kernels, faults = json.loads(printed.splitlines()[-1])
    assert kernels.keys() >= PRESETS.keys()
    assert kernels == {name: row[list(EXPECTED).index(gpu)] for name, row in KERNELS.items()}
    for pattern, fault in zip(REJECTED.get(gpu, []), faults, strict=True):
        assert re.search(pattern, fault)
    skipped = {name: found["skipped"] for name, found in cases.items() if "skipped" in found}
    assert (platform, skipped.keys()) == EXPECTED[gpu]
    for name, reason in skipped.items():
        assert ("dtype not supported" if "fp32" in name else "dependencies not avail") in reason
    for case in cases_for(full=False):
        name = str(case.control) + "_compiled" * case.compiled
        if name not in skipped and case.table != METHODS:
            assert bool(cases[name]["attention"]) == (case.architecture != "mamba2"), name
            assert bool(cases[name]["experts"]) == MODEL_TYPES[case.architecture].has_experts
            assert (cases[name]["graphs"] != "NONE") == (case.compiled or case.workloads)
    assert cases["quantized"]["experts"] == ["ours"]
    for name, (_, keys, _) in HEADS.items():
        assert {(x["heads"], x["outside"]) for x in cases[name]["probed"]} == {(keys // 2, 0)}
        assert (cases[name]["attention"], cases[name]["caches"]) == FP8_CACHES[gpu], printed


@pytest.fixture(scope="module")
def interpreting():
    # With an empty list of devices, vLLM keeps Triton although it finds no driver.
    with Engines(600, {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}) as engines:
        yield engines


@pytest.mark.full(but=["mixtral-torch.float16"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixtral", torch.float32),
        ("mixtral", torch.float16),
        ("mistral", torch.float16),
        ("bloom", torch.float32),
    ],
    ids=str,
)
def test_the_triton_kernels_of_vllm_pass_lockstep(interpreting, tmp_path, name, dtype):
    heads = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_model(name, dtype, 1, real_heads=True, **heads).save_pretrained(tmp_path)
    setup = Setup(
        tmp_path, engine_args={"worker_extension_cls": "tests.support.triton_back_ends.OnTriton"}
    )
    reference = default_reference(open_checkpoint(tmp_path), accept=["exact-gelu"])
    outcome = run_lockstep(interpreting, reference, setup)
    assert outcome.report(), str(outcome.report())
    kinds = {finding.op or finding.kind for finding in outcome.findings}
    assert "attention" in kinds
    assert "Triton attention ran, with ieee" in interpreting.log
    assert ("experts" in kinds) == ("Triton experts ran" in interpreting.log) == (name == "mixtral")


@pytest.mark.full
def test_the_triton_back_end_of_vllm_holds_our_fp8_codes(interpreting, tmp_path):
    heads = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = with_attention("llama", "kv-fp8", torch.float16, blocks=1, real_heads=True, **heads)
    export(model, tmp_path)
    arguments = {"worker_extension_cls": "tests.support.triton_back_ends.OnTritonBackend"}
    setup = Setup(tmp_path, engine_args=arguments)
    report = run_lockstep(
        interpreting, default_reference(open_checkpoint(tmp_path)), setup
    ).report()
    assert report, str(report)
    assert "held FP8 codes in 1 of the 1 layers" in str(report), interpreting.log
