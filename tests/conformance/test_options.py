"""The files and options that a user gives the suite."""

from importlib import import_module
from types import SimpleNamespace

import pytest

from brevitas_vllm import RefusedError
from brevitas_vllm_conformance import expectations
from brevitas_vllm_conformance.cases import METHODS, cases_for
from brevitas_vllm_conformance.selection import select
from tests.support import ROOT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[[expect]]\ntests = "*"', r"expect\[0\].reason: Field required"),
        (b'[[expect]]\ntests = "*"\nreason = " "', r"\[0\].reason: String should have"),
        (b'[[expect]]\ntests = "*"\nreason = "a"\nrn = false', r"\[0\].rn: Extra inputs"),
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


def selected(**options):
    defaults = {"dtype": [], "tp": [], "full": False, "checkpoint": [], "seeds": 1}
    defaults["engine_arg"] = []
    return select(SimpleNamespace(**defaults | options))


def test_one_device_in_one_dtype_still_gets_every_type():
    cases = selected(dtype=["fp16"], tp=[1])
    assert {(case.dtype, case.tp) for case in cases} == {("fp16", 1)}
    kept = (x for x in cases_for(full=False) if x.table != METHODS or x.dtype == "fp16")
    assert {case.architecture for case in cases} == {case.architecture for case in kept}


def test_each_size_that_is_asked_for_runs():
    assert {case.tp for case in selected(tp=[2, 8])} == {2, 8}
    with pytest.raises(RefusedError, match="--tp 5"):
        selected(tp=[1, 5])
    with pytest.raises(RefusedError, match="must also list 1 or 2"):
        selected(tp=[8])


@pytest.mark.parametrize("suite", ["conformance", "benchmarks"])
def test_the_docs_have_every_option(suite):
    page = (ROOT / f"docs/{suite}.md").read_text(encoding="utf-8")
    options = import_module(f"brevitas_vllm_{suite}.options").OPTIONS
    assert [flag for flag in options if f"`{flag}" not in page] == []


def test_an_expectation_for_a_renamed_test_says_so():
    old, new = "test_contract_call[LLM.generate]", "test_contract[LLM.generate]"
    known = expectations.Expectations(expect=[{"tests": old, "reason": "It is broken."}])
    (line,) = known.unmatched([new, "test_rows[a]"])
    assert f"may have renamed them. The closest name is {new}." in line
    assert list(known.unmatched([old])) == []
