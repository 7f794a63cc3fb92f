"""Reports, their comparison, and the files and options that a user gives the suite."""

import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from brevitas_vllm import RefusedError
from brevitas_vllm.cli import main
from brevitas_vllm.reports import pages
from brevitas_vllm.reports.schema import CONTROL_NOT_NEEDED, SuiteReport, load
from brevitas_vllm.vllm_utils.versions import too_old
from brevitas_vllm_conformance import expectations
from brevitas_vllm_conformance.cases import DEFAULT
from brevitas_vllm_conformance.selection import select
from mutants.table import MUTANTS

ROOT = Path(__file__).parents[1]
# Written by a release, and never to be edited: every later one must read it.
FORMAT_1 = Path(__file__).with_name("report_format_1.json")
CASE = "types-qwen2-fp32-tp2"
TEST = f"test_rows[{CASE}-w8a8]"
SCHEME = "weights int8 per channel, inputs dynamic int8 per token"


def test_format_1_opens_whole(tmp_path):
    pages.write(load(FORMAT_1), tmp_path)
    # Fields that the format has gained since then are not set.
    kept = load(FORMAT_1).model_dump_json(exclude_unset=True)
    assert json.loads(kept) == json.loads(FORMAT_1.read_bytes())
    assert load(tmp_path) == load(FORMAT_1)
    assert "PASSED" in (tmp_path / "report.html").read_text(encoding="utf-8")


def with_result(**fields):
    return lambda report: report["tests"][TEST].update(fields)


def with_kernel(name):
    return lambda report: report["engines"][CASE]["kernels"].update({SCHEME: [name]})


def unchanged(report):
    pass


FAILING = with_result(outcome="failed", message="at o_proj\nand more")


@pytest.mark.parametrize(
    ("old", "new", "status", "printed"),
    [
        (unchanged, unchanged, 0, "No regression."),
        (unchanged, FAILING, 1, f"New failures (1):\n  {TEST}: at o_proj\n"),
        (unchanged, with_result(outcome="expected"), 1, "New failures (1)"),
        (FAILING, unchanged, 0, f"Fixes (1):\n  {TEST}"),
        (FAILING, FAILING, 0, "Still failing (1)"),
        (unchanged, lambda r: r["tests"].pop(TEST), 1, f"vanished (1):\n  {TEST}: now absent"),
        (unchanged, with_result(outcome="skipped"), 1, f"{TEST}: now skipped"),
        (unchanged, with_result(outcome="skipped", reason=CONTROL_NOT_NEEDED), 0, "No regression."),
        (FAILING, with_result(outcome="skipped", reason=CONTROL_NOT_NEEDED), 0, "did not run now"),
        (with_result(outcome="expected"), FAILING, 1, "New failures (1)"),
        (with_result(outcome="skipped"), with_result(outcome="expected"), 1, "New failures (1)"),
        (lambda r: r.update(platform="Acme"), unchanged, 1, "fell back to the reference platform"),
        (FAILING, lambda r: (FAILING(r), r.update(finished=False)), 1, "the run did not finish"),
        (with_kernel("a"), with_kernel("b"), 0, f"Changed kernels (1):\n  {SCHEME}: a -> b"),
        (with_result(share=0.2), with_result(share=0.9), 0, f"{TEST}: 20% -> 90% of the bound"),
        (unchanged, lambda r: r["versions"].update(vllm="9"), 0, "vllm: 0.35.0 -> 9"),
        (with_kernel("a"), with_kernel("portable"), 1, "Fell back to the portable kernel (1)"),
    ],
)
def test_compare(tmp_path, capsys, old, new, status, printed):
    # As PowerShell saves the output of a command.
    for name, change, encoding in (("old", old, "utf-8-sig"), ("new", new, "utf-16")):
        report = json.loads(FORMAT_1.read_bytes())
        change(report)
        (tmp_path / name).write_text(json.dumps(report, indent=1), encoding)
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == status
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "format_version is 2. Upgrade"),
        ('{"format_version": 1}', "date: Field required"),
        ("[]", "the file: Input should be"),
        ("<testsuites>", "Expecting value"),
    ],
)
def test_compare_names_a_file_that_is_no_report(tmp_path, capsys, text, cause):
    (tmp_path / "bad").write_text(text)
    assert main(["compare", str(FORMAT_1), str(tmp_path / "bad")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[[expect]]\ntests = "*"', "entry 1, reason: Field required"),
        (b'[[expect]]\ntests = "*"\nreason = " "', "entry 1, reason: String should have"),
        (b'[[expect]]\ntests = "*"\nreason = "a"\nrn = false', "entry 1, rn: Extra inputs"),
        (b"format_version = 2", "format_version: Input should be 1"),
        (b"test_a\ntest_b", "line 1"),
        ("# é".encode("utf-16"), "TOML in UTF-8"),
    ],
)
def test_a_bad_expectations_file_is_refused(tmp_path, content, cause):
    (tmp_path / "known.toml").write_bytes(content)
    with pytest.raises(RefusedError, match=cause):
        expectations.load(tmp_path / "known.toml")


def test_the_example_vendors_expectations_open():
    assert expectations.load(ROOT / "examples/vendor/expectations.toml").expect


def test_a_pass_needs_a_quantized_value_that_was_compared(tmp_path):
    report = json.loads(FORMAT_1.read_bytes())
    control = report["tests"][TEST] | {
        "place": report["tests"][TEST]["place"] | {"table": "control"}
    }
    for result in report["tests"].values():
        result["outcome"] = "expected" if "share" in result else "passed"
    report["tests"]["test_control[]"] = control
    assert "proves nothing" in SuiteReport(**report).verdict


def selected(**options):
    defaults = {"dtype": [], "tp": [], "full": False, "checkpoint": [], "seeds": 1}
    defaults["engine_arg"] = []
    return select(SimpleNamespace(**defaults | options))


def test_one_device_in_one_dtype_still_gets_every_type():
    cases = selected(dtype=["fp16"], tp=[1])
    assert {(case.dtype, case.tp) for case in cases} == {("fp16", 1)}
    assert {case.architecture for case in cases} == {case.architecture for case in DEFAULT}


def test_each_size_that_is_asked_for_runs():
    assert {case.tp for case in selected(tp=[2, 8])} == {2, 8}
    with pytest.raises(RefusedError, match="--tp 5"):
        selected(tp=[1, 5])
    with pytest.raises(RefusedError, match="must also list 1 or 2"):
        selected(tp=[8])


@pytest.mark.parametrize(
    ("version", "refused"),
    [("0.33.1", True), ("0.34.0rc1+acme", False), ("0.1.dev5+g1", False), ("0.36.0", False)],
)
def test_an_old_vllm_is_named(version, refused):
    assert bool(too_old(version)) == refused


@pytest.mark.parametrize("suite", ["conformance", "benchmarks"])
def test_the_docs_have_every_option(suite):
    page = (ROOT / f"docs/{suite}.md").read_text(encoding="utf-8")
    options = import_module(f"brevitas_vllm_{suite}.options").OPTIONS
    assert [flag for flag in options if f"`{flag}" not in page] == []


@pytest.mark.parametrize("name", MUTANTS)
def test_each_mutant_still_fits_the_source_and_the_default_suite(name):
    mutant = MUTANTS[name]
    compile(mutant.mutated(), mutant.file, "exec")
    assert mutant.case in map(str, DEFAULT)
