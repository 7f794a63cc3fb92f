"""Reports, and their comparison."""

import json

import pytest

from brevitas_vllm.cli import main
from brevitas_vllm.reports import pages
from brevitas_vllm.reports.schema import CONTROL_NOT_NEEDED, SuiteReport, load
from tests.support import FROZEN_REPORT

CASE = "types-qwen2-fp32-tp2"
TEST = f"test_rows[{CASE}-w8a8]"
SCHEME = "weights int8 per channel, inputs dynamic int8 per token"


def test_format_1_opens_whole(tmp_path):
    pages.write(load(FROZEN_REPORT), tmp_path)
    # Fields that the format has gained since then are not set.
    kept = load(FROZEN_REPORT).model_dump_json(exclude_unset=True)
    assert json.loads(kept) == json.loads(FROZEN_REPORT.read_bytes())
    assert load(tmp_path) == load(FROZEN_REPORT)
    assert "PASSED" in (tmp_path / "report.html").read_text(encoding="utf-8")


def with_result(**fields):
    return lambda report: report["tests"][TEST].update(fields)


def with_kernel(name):
    return lambda report: report["engines"][CASE]["kernels"].update({SCHEME: [name]})


def unchanged(report):
    pass


def of_a_later_release(dropped, **fields):
    def change(report):
        tests = {name: each for name, each in report["tests"].items() if dropped not in name}
        report.update(suite="later", tests=tests, **fields)

    return change


EARLIER_REASON = "no quantized case of this control failed; -k control runs it"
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
        (unchanged, with_result(outcome="skipped", reason=EARLIER_REASON), 0, "No regression."),
        (unchanged, of_a_later_release(TEST), 0, f"has renamed or dropped (1):\n  {TEST}"),
        (unchanged, of_a_later_release(CASE), 1, "Cases that vanished"),
        (unchanged, of_a_later_release(TEST, arguments=["-k=a"], deselected=1), 1, "vanished (1)"),
        (unchanged, of_a_later_release(TEST, arguments=["--ignore=['a']"]), 1, "vanished (1)"),
        (with_result(outcome="expected"), FAILING, 1, "New failures (1)"),
        (with_result(outcome="skipped"), with_result(outcome="expected"), 1, "New failures (1)"),
        (lambda r: r.update(platform="Acme"), unchanged, 1, "fell back to the reference platform"),
        (FAILING, lambda r: (FAILING(r), r.update(finished=False)), 1, "the run did not finish"),
        (with_kernel("a"), with_kernel("b"), 0, f"Changed kernels (1):\n  {SCHEME}: a -> b"),
        (with_result(share=0.2), with_result(share=0.9), 0, f"{TEST}: 20% -> 90% of the bound"),
        (unchanged, lambda r: r["versions"].update(vllm="9"), 0, "vllm: 0.35.0 -> 9"),
        (lambda r: r.update(arguments=[]), unchanged, 0, "selection: all -> '-k=types-qwen2"),
        (with_kernel("a"), with_kernel("portable"), 1, "Fell back to the portable kernel (1)"),
    ],
)
def test_compare(tmp_path, capsys, old, new, status, printed):
    # As PowerShell saves the output of a command.
    for name, change, encoding in (("old", old, "utf-8-sig"), ("new", new, "utf-16")):
        report = json.loads(FROZEN_REPORT.read_bytes())
        change(report)
        (tmp_path / name).write_text(json.dumps(report, indent=1), encoding)
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == status
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "format_version is 2. Upgrade"),
        ('{"format_version": 1}', "date: Field required"),
        ("[]", "the top level: Input should be"),
        ("<testsuites>", "Expecting value"),
    ],
)
def test_compare_names_a_file_that_is_no_report(tmp_path, capsys, text, cause):
    (tmp_path / "bad").write_text(text)
    assert main(["compare", str(FROZEN_REPORT), str(tmp_path / "bad")]) == 2
    assert cause in capsys.readouterr().err


def test_a_pass_needs_a_quantized_value_that_was_compared(tmp_path):
    report = json.loads(FROZEN_REPORT.read_bytes())
    control = report["tests"][TEST] | {
        "place": report["tests"][TEST]["place"] | {"table": "control"}
    }
    for result in report["tests"].values():
        result["outcome"] = "expected" if "share" in result else "passed"
    report["tests"]["test_control[]"] = control
    assert "proves nothing" in SuiteReport(**report).verdict
