"""The workload `invariant`, and engines under VLLM_BATCH_INVARIANT=1."""

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.errors import EngineError
from brevitas_vllm.verification import run
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.case_models import build
from brevitas_vllm_fixtures.model_types import LONG_CONFIGS
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.lockstep.test_ops import SMOL

INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
PLANTED = {"worker_extension_cls": "tests.support.faults.KernelSplitsLargeBatches"}
SAME = "the batch changed no bit of a request"


def report_of(engines, folder, environment=INVARIANT, tp=1, **arguments):
    setup = Setup(folder, tp, 0, ["invariant"], arguments, environment)
    return run.run_lockstep(engines, run.default_reference(open_checkpoint(folder)), setup).report()


def check_invariant(report):
    assert report, str(report)
    assert report.setting["Determinism, under VLLM_BATCH_INVARIANT=1"].startswith(SAME)
    assert not report.coverage["invariant"].gaps


def check_planted(report):
    assert report.failures[0].startswith("model.layers.1.mlp.down_proj, rank 0")
    assert "output, other bits in a crowd" in report.failures[0]
    assert "It ran on " in report.failures[0]


@pytest.fixture(scope="module")
def weight_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weight_only")
    export(quantized_model("llama", torch.float32, [SCHEMES["w4a16"]] * 2), folder)
    return folder


def test_by_default_the_first_op_that_depends_on_its_batch_is_only_reported(engines, weight_only):
    report = report_of(engines, weight_only, {})
    assert report, str(report)
    assert report.setting["Determinism"].startswith(
        "the first op whose result depends on its batch is model.layers.0.self_attn.q_proj, where"
    )
    assert report.setting["Determinism"].endswith("It ran on cpu_decode")


@pytest.mark.parametrize("is_large", [False, True])
def test_under_the_variable_a_kernel_that_depends_on_its_batch_fails(
    engines, weight_only, is_large, monkeypatch
):
    monkeypatch.setattr(run, "is_large", lambda _: is_large)
    check_invariant(report_of(engines, weight_only))
    check_planted(report_of(engines, weight_only, **PLANTED))


@pytest.mark.parametrize(
    ("table", "architecture", "dtype", "tp"),
    [
        ("types", "mistral", "fp32", 4),
        ("types", "mixtral", "fp32", 1),
        ("algorithms", "gpt2", "fp32", 1),
        ("attention", "mistral", "bf16", 1),
        ("attention", "llama", "fp32", 1),
        ("schemes", "llama", "bf16", 1),
        ("types", "gpt_oss", "bf16", 2),
    ],
)
@pytest.mark.full(but=["types-mixtral*"])
def test_the_reference_platform_is_invariant(engines, tmp_path, table, architecture, dtype, tp):
    export(build(table, architecture, dtype, **LONG_CONFIGS.get(architecture, {})).model, tmp_path)
    check_invariant(report_of(engines, tmp_path, tp=tp))


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_a_trained_model(engines, tmp_path, scheme):
    assert main(["quantize", SMOL, f"--scheme={scheme}", "-o", str(tmp_path / "out")]) == 0
    check_invariant(report_of(engines, tmp_path / "out"))
    check_planted(report_of(engines, tmp_path / "out", **PLANTED))


def test_with_no_other_batch_the_verdict_says_nothing_of_determinism(engines, weight_only):
    plain = {"max_num_seqs": 1, "enable_chunked_prefill": False, "enable_prefix_caching": False}
    report = report_of(engines, weight_only, {}, **plain)
    assert "Determinism" not in report.setting
    assert not report.compared


def test_a_scale_that_spans_the_batch_is_refused(engines, tmp_path):
    export(quantized_model("llama", torch.float32, [FEATURES["dynamic-tensor"]]), tmp_path)
    with pytest.raises(RefusedError, match=r"model\.layers\.0\..*per-tensor scale spans the batch"):
        report_of(engines, tmp_path)


@pytest.mark.full
def test_what_the_reference_platform_cannot_make_invariant_is_refused(engines, tmp_path):
    tiny_model("deepseek_v2", torch.float32).save_pretrained(tmp_path)
    with pytest.raises((RefusedError, EngineError), match="lacks batch invariance in MLA"):
        report_of(engines, tmp_path)
