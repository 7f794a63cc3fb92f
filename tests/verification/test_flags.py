"""`verify` runs the engine as the user's flags and config file say."""

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.cli import main
from brevitas_vllm.reports.schema import load
from brevitas_vllm.verification.flags import resolve_flags

CONFIG = """\
# Our production settings.
port: 8001
tensor-parallel-size: 2
dtype: float16
block_size: 32
max-model-len: 200
enable-prefix-caching: false
"""


def flags_of(engines, tmp_path, text, arguments=(), tp=None, dtype=None, encoding="utf-8"):
    (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
    return resolve_flags(engines, tp, dtype, dict(arguments), tmp_path / "serve.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(CONFIG, "utf-8"), (CONFIG.replace("\n", "\r\n"), "utf-8-sig"), (f"---\n{CONFIG}", "utf-8")],
    ids=["clean", "notepad", "marked"],
)
def test_a_config_file_is_read_as_vllm_serve_reads_it(engines, tmp_path, text, encoding):
    flags = flags_of(engines, tmp_path, text, encoding=encoding)
    assert (flags.tp, flags.dtype, flags.file.ignored) == (2, torch.float16, ["port"])
    assert {"block_size", "max_model_len", "enable_prefix_caching"} < set(flags.file.names)


def test_engine_arguments_override_the_file_and_flags_override_both(engines, tmp_path):
    arguments = {"tensor_parallel_size": 3, "dtype": "bfloat16"}
    flags = flags_of(engines, tmp_path, CONFIG, arguments)
    assert (flags.tp, flags.dtype) == (3, torch.bfloat16)
    flags = flags_of(engines, tmp_path, CONFIG, arguments, 1, "fp32")
    assert (flags.tp, flags.dtype) == (1, torch.float32)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lines such as"),
        ("--block-size 32", "lines such as"),
        ("block-size: [32", "line 1"),
        ("block-size: many", "block-size"),
        ("blok-size: 32", "blok-size"),
        ("enable-prefx-caching: false", "no option enable-prefx-caching"),
        ("data-parallel-size: 2", "Verify one replica"),
        ("hf-overrides: {rope_theta: 5}", "a copy of config.json"),
    ],
)
def test_a_wrong_config_file_is_refused_with_its_cause(engines, tmp_path, text, cause):
    with pytest.raises(RefusedError, match=cause):
        flags_of(engines, tmp_path, text)


@pytest.mark.parametrize(
    ("device", "given", "eager"),
    [
        ("cuda", {}, False),
        ("cuda", {"enforce_eager": True}, True),
        ("cpu", {}, None),
        ("cpu", {"compilation_config": {"mode": 2}}, False),
    ],
)
def test_a_gpu_compiles_unless_it_is_told_otherwise(engines, device, given, eager):
    arguments = resolve_flags(engines, None, None, given, None).engine_args(device)
    assert arguments.get("enforce_eager") is eager


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workloads": ["longg"]}, "no workload 'longg'. Choose from short, long"),
        ({"workloads": []}, "no workload"),
        ({"dtype": "int8"}, "The dtype 'int8' is none of"),
        ({"engine_args": {"nnodes": 2}}, "distributed_executor_backend=ray"),
        ({"engine_args": {"blok_size": 32}}, "Did you mean block_size?"),
    ],
)
def test_a_wrong_flag_is_refused(exported, options, cause):
    with pytest.raises(RefusedError, match=cause):
        verify(exported, **options)


def test_a_live_reference_judges_only_its_own_dtype(model, exported):
    with pytest.raises(RefusedError, match="cannot judge an engine in float32"):
        verify(exported, model, dtype="fp32")


@pytest.mark.full
def test_the_flags_reach_the_engine_and_the_report(exported, tmp_path, capsys):
    (tmp_path / "serve.yaml").write_text(CONFIG, encoding="utf-8")
    options = f"--config={tmp_path}/serve.yaml", "--engine-arg=max-model-len=129", "--dtype=fp32"
    options += "--workload=long,prefix", "--seed=5", f"--report={tmp_path}/out"
    assert main(["verify", str(exported), *options]) == 0
    printed = capsys.readouterr()
    for words in (
        "TP 2, float32, not compiled",
        "long: to position 127, in 3 chunks and 4 cache blocks",
        "prefix: the engine has prefix caching off",
        "config file were not used: port.",
        "Brevitas evaluated this model in bfloat16",
    ):
        assert words in printed.out
    assert "Running the workload long" in printed.err

    report = load(tmp_path / "out")
    outcomes = {name: result.outcome for name, result in report.tests.items()}
    assert outcomes == {"verify[long]": "passed", "verify[prefix]": "skipped"}
    assert report.seed == 5
    assert "Workloads not compared: short, crowded, prefix," in report.verdict
    assert 64 < max(next(iter(report.engines.values())).positions) <= 127
    assert "by position" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert main(["compare", str(tmp_path / "out"), str(tmp_path / "out")]) == 0
