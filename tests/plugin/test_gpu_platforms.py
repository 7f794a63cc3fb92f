"""vLLM's GPU code without a GPU: its platforms, told of a device, and its Triton kernels."""

import inspect
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from brevitas_vllm import export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.engines.job import Platform
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.quantization.presets import FORMATS
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_conformance.cases import CONTROL, METHODS, Case
from brevitas_vllm_conformance.conftest import _only_what_the_platform_has
from brevitas_vllm_fixtures.case_models import TABLES
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import tiny_model
from tests.support import ROOT
from tests.support.scripts import with_attention
from tests.support.simulated.cases import gpu_cases, matches

PLATFORMS = {
    **dict.fromkeys(("A100", "H100", "B200"), "NonNvmlCudaPlatform"),
    "MI300X": "RocmPlatform",
}
# For each reason to skip a case: the GPUs that have it, and patterns for the cases.
SKIPPED = {
    "dtype not supported": (PLATFORMS, ["*-deepseek_v[23]-fp32-*"]),
    # MLA's prefill needs AITER or flash-attn there, and vLLM's CUDA wheel brings neither.
    "dependencies not avail": (["MI300X"], ["*-deepseek_v2-bf16-*", "*-deepseek-v3", "*_mla-*"]),
    "implement the MXFP4 linear layer": (["MI300X"], ["*-ct_mxfp4*", "*-quark_mxfp4-*"]),
    "Min capability: 89": (["A100"], ["*-quark_fp8*"]),
    "Marlin FP4 not available": (["MI300X"], ["*-ct_nvfp4a16-*"]),
}
# For a linear layer and for experts, vLLM's kernels that pass the probe, on each GPU in turn.
MIXED, MX, NONE = ["Marlin Humming", "MarlinExperts"], ["MarlinMx", "MarlinExperts"], ["", ""]
HOPPER = "Machete Humming Marlin"
KERNELS = {
    "w4a16": (MIXED, ["Humming Marlin", "MarlinExperts"], MIXED, NONE),
    "w8a16": (MIXED, [HOPPER, "MarlinExperts"], MIXED, NONE),
    "w8a8": (
        ["Marlin Humming Cutlass", "MarlinExperts FusedMoe"],
        [f"{HOPPER} Cutlass", "MarlinExperts FusedMoe"],
        ["Marlin Humming", "MarlinExperts FusedMoe"],
        ["", "FusedMoe"],
    ),
    "fp8": (NONE, ["", "FusedMoe"], ["Cutlass", "FusedMoe"], NONE),
    "mxfp4": (MX, MX, MX, NONE),
    "mxfp8": (MX, MX, MX, NONE),
    "w8a8-asym": (
        ["Marlin Humming Cutlass", "MarlinExperts"],
        [f"{HOPPER} Cutlass", "MarlinExperts"],
        MIXED,
        NONE,
    ),
}
# The query heads, KV heads and head size of Gemma 2 27B and Qwen2.5 7B, which two ranks share.
HEADS = {"fp8-kv-gemma": (32, 16, 128), "fp8-kv-qwen": (28, 4, 128)}
FP8_CACHES = {
    "A100": (["FLASH_ATTN"], ["auto"]),
    **dict.fromkeys(("H100", "B200"), (["TRITON_ATTN"], ["fp8_e4m3"])),
    "MI300X": (["ROCM_ATTN"], ["fp8_e4m3"]),
}
# Patterns for all cases but the controls, in parts that each take a few minutes at most.
_TABLES = {name.partition("-")[0] for name in gpu_cases(full=False)} - {CONTROL, "types", "kernels"}
QUANTIZED = {"types": ["types-*"], "kernels": ["kernels-*"], "others": [f"{x}-*" for x in _TABLES]}
REJECTED = {"H100": [r"Machete.* one-hot inputs", r"Cutlass.* worst case error"]}


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """The GPUs share the cases' models."""
    models = tmp_path_factory.mktemp("models")

    def simulate(gpu, *options):
        command = [sys.executable, "-m", "tests.support.simulated.gpus", gpu, f"--models={models}"]
        printed = subprocess.check_output([*command, *options], cwd=ROOT, text=True)
        return SimpleNamespace(**json.loads(printed.splitlines()[-1]))

    return simulate


@pytest.fixture(scope="module")
def with_fp8_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    # Triton's interpreter has no bfloat16.
    for name, (queries, keys, size) in HEADS.items():
        heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}
        shape = {"blocks": 1, "real_heads": True, "hidden_size": 2 * queries, **heads}
        export(with_attention("qwen2", "kv-fp8", torch.float16, **shape), folder / name)
    return list(folder.iterdir())


def check_cases(gpu, simulated, patterns):
    """Each case that matches was built, or has a known reason to be skipped."""
    assert simulated.platform == PLATFORMS[gpu]
    assert {name: x["failed"] for name, x in simulated.cases.items() if "failed" in x} == {}
    cases = {n: x for n, (x, _) in gpu_cases(full=False).items() if matches(n, patterns)}
    assert cases
    for name, case in cases.items():
        found = simulated.cases[name]
        reasons = [why for why, (on, own) in SKIPPED.items() if gpu in on and matches(name, own)]
        assert bool(reasons) == ("skipped" in found), (name, found)
        if reasons:
            assert reasons[0] in found["skipped"], name
            continue
        has_experts = case.table == METHODS or MODEL_TYPES[case.architecture].has_experts
        assert bool(found["attention"]) == (case.architecture != "mamba2"), name
        assert bool(found["experts"]) == has_experts, name
        assert (found["graphs"] != "NONE") == (case.compiled or case.workloads), name
        if case.table not in (CONTROL, METHODS):
            assert found["kernels"], name
            # A block that is left in float gets vLLM's own experts.
            has_float_block = "float" in TABLES.get(case.table, ())
            assert found["experts"][-1:] == ["ours"] * has_experts, name
            assert len(found["experts"]) == has_experts * (1 + has_float_block), name
        # The suite fails a case whose forced kernels do not run, unless it has skipped the case.
        if case.kernels in ("vllm_mixed", "vllm_scaled"):
            is_skipped = case.kernels in simulated.lacking_kernels
            assert (case.kernels in found["kernels"]) != is_skipped, (name, found)


@pytest.mark.parametrize("gpu", PLATFORMS)
@pytest.mark.full
def test_back_ends_and_our_imitations_of_kernels_on_a_simulated_gpu(simulate, with_fp8_caches, gpu):
    patterns = "control-*", "kernels-mixtral-*_compiled"
    simulated = simulate(gpu, "--cases", *patterns, "--caches", *with_fp8_caches)
    check_cases(gpu, simulated, patterns)
    assert simulated.kernels.keys() >= FORMATS.keys()
    column = list(PLATFORMS).index(gpu)
    assert simulated.kernels == {name: row[column] for name, row in KERNELS.items()}
    for pattern, fault in zip(REJECTED.get(gpu, []), simulated.faults, strict=True):
        assert re.search(pattern, fault)
    for name, (_, keys, _) in HEADS.items():
        found = simulated.cases[name]
        assert {(x["heads"], x["outside"]) for x in found["probed"]} == {(keys // 2, 0)}
        assert (found["attention"], found["caches"]) == FP8_CACHES[gpu], found
        assert found["probed"][-1]["above 2 GB"] == [False, True][: 1 + (gpu == "MI300X")]


@pytest.mark.full
@pytest.mark.parametrize("gpu", PLATFORMS)
@pytest.mark.parametrize("part", QUANTIZED)
def test_each_quantized_case_is_built_on_a_simulated_gpu(simulate, gpu, part):
    check_cases(gpu, simulate(gpu, "--cases", *QUANTIZED[part]), QUANTIZED[part])


@pytest.mark.parametrize("kernels", ["vllm_mixed", "vllm_scaled"])
def test_the_suite_skips_a_case_whose_kernels_the_device_lacks(kernels):
    platform = Platform("Cuda", False, "", "cuda", (torch.bfloat16,), 1, {"vllm_scaled": "no int8"})
    case = Case("kernels", "llama", "bf16", 1, kernels=kernels)
    engines = SimpleNamespace(platform=platform, lack_of_devices=lambda _: None)
    request = SimpleNamespace(
        node=SimpleNamespace(callspec=SimpleNamespace(params={"case": case})),
        getfixturevalue=lambda _: SimpleNamespace(engines=engines),
    )
    try:
        reason = inspect.unwrap(_only_what_the_platform_has)(request)
    except pytest.skip.Exception as skipped:
        reason = skipped.msg
    assert reason == platform.lacking_kernels.get(kernels)


@pytest.fixture(scope="module")
def interpreting():
    # With an empty list of devices, vLLM keeps Triton although it finds no driver.
    with Engines(600, {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}) as engines:
        yield engines


@pytest.mark.full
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
