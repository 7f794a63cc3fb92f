"""`brevitas-vllm conformance` as its users run it: from a wheel, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from brevitas_vllm.cli import main
from brevitas_vllm.reports.schema import load
from tests.support import FROZEN_REPORT, ROOT

FAULT = '--engine-arg=worker_extension_cls="tests.support.faults.TroubledByType"'
WRONG = "test_rows[types-qwen2-fp32-tp2-w8a8-static]"
CRASHED, EXPECTED = (f"test_rows[types-mistral-fp32-tp2-{row}]" for row in ("w8a8", "w4a16"))
SOUND = "test_logits[types-qwen3-fp32-tp2]"
OWN = "test_checkpoint[checkpoint-my_model-bf16-tp1]"
MARKUP = "<img src=x onerror=alert(1)> | **loud** `@someone`"
EXPECTATIONS = f"""
[[expect]]
tests = "{EXPECTED}"
reason = "{MARKUP}"

[[expect]]
tests = "{WRONG}"
error = "some other failure"
reason = "This one must not hide it."

[[expect]]
tests = "*types-qwen3-*"
reason = "Mended since."

[[expect]]
tests = "test_gone*"
reason = "Renamed since."
"""


def install(source, scratch):
    """Builds a wheel from a copy, because building leaves files behind."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(source, scratch / "source", ignore=litter)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "-o", scratch, scratch / "source"], check=True)
    target = "--python", sys.executable, "--target", scratch / "site", "--compile-bytecode"
    subprocess.run(
        [*uv, "pip", "install", "--no-deps", *target, *scratch.glob("*.whl")], check=True
    )
    return scratch / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = install(ROOT, tmp_path_factory.mktemp("wheel"))
    shutil.copytree(ROOT / "tests", site / "tests")
    return site


def conformance(sites, folder, *arguments):
    command = [sites[0] / "bin/brevitas-vllm", "conformance", "--report", "out", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sites))}
    environment["HF_HUB_OFFLINE"] = "1"
    run = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    print(run.stdout, run.stderr)
    assert f"rootdir: {sites[0]}" in run.stdout
    run.folder, run.report = folder / "out", load(folder / "out")
    return run


def test_the_wheel_has_every_file_of_the_packages(site):
    for source in ("brevitas_vllm", "conformance", "fixtures", "benchmarks"):
        installed = site / (source if "_" in source else f"brevitas_vllm_{source}")
        files = (f.relative_to(ROOT / source) for f in (ROOT / source).rglob("*") if f.is_file())
        wanted = [f for f in files if not {"__pycache__", "history", "frozen"} & set(f.parts)]
        assert [file for file in wanted if not (installed / file).exists()] == []


@pytest.fixture(scope="module")
def troubled(site, exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    # As Notepad saves it.
    (folder / "known.toml").write_text(EXPECTATIONS, encoding="utf-8-sig", newline="\r\n")
    shutil.copytree(exported, folder / "my model")
    controls = [f"control-{name}-fp32-tp2]" for name in ("qwen3", "mistral")]
    tests = " or ".join([WRONG, CRASHED, EXPECTED, SOUND, OWN, *controls])
    options = "--seed=3", FAULT, "--expect", "known.toml", "--checkpoint", "my model"
    return conformance([site], folder, "-k", tests, *options)


@pytest.mark.full
def test_a_failure_says_where_and_how_to_repeat_it(troubled):
    assert troubled.returncode == 1
    place = r"model\.layers\.0\.self_attn\.v_proj, rank 0, step \d"
    assert re.search(place + r": output, worst case: error [\d.]+, bound [\d.e-]+", troubled.stdout)
    assert re.search(r"rows +1 FAIL +FAIL", troubled.stdout)
    result = troubled.report.tests[WRONG]
    assert (result.outcome, result.cause) == ("failed", "values")
    assert result.repeat in troubled.stdout
    assert shlex.split(result.repeat)[2:] == [
        "-k",
        WRONG,
        "--seed=3",
        "--checkpoint=my model",
        FAULT,
    ]


@pytest.mark.full
def test_a_crash_fails_its_own_cases_and_the_run_goes_on(troubled):
    tests = troubled.report.tests
    assert (tests[CRASHED].outcome, tests[CRASHED].cause) == ("failed", "engine")
    assert "died unexpectedly" in tests[CRASHED].message
    assert [tests[name].outcome for name in (SOUND, OWN)] == ["passed"] * 2


@pytest.mark.full
def test_a_control_runs_only_after_its_quantized_case_has_failed(troubled):
    tests = troubled.report.tests
    assert tests["test_control[control-mistral-fp32-tp2]"].cause == "engine"
    assert not tests["test_control[control-qwen3-fp32-tp2]"].was_needed
    assert "suspect the platform" in troubled.stdout


@pytest.mark.full
def test_an_expected_failure_is_no_pass_and_stale_entries_are_named(troubled):
    assert troubled.report.tests[EXPECTED].outcome == "expected"
    passes, gone = troubled.report.stale
    assert "*types-qwen3-* matches tests that now pass" in passes
    assert "test_gone* matches no test" in gone
    assert gone in troubled.stdout
    suite = ElementTree.parse(troubled.folder / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["7", "3", "2"]


@pytest.mark.full
def test_the_summary_keeps_a_reason_as_text(troubled):
    summary = (troubled.folder / "summary.md").read_text(encoding="utf-8")
    assert "FAILED: 3 of 7 tests failed" in summary
    assert f"`` {MARKUP} ``" in summary


@pytest.mark.full
def test_the_page_in_a_browser(troubled, page):
    url, requests = (troubled.folder / "report.html").as_uri(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    assert page.inner_text("#verdict") == "FAILED: 3 of 7 tests failed."
    about = page.inner_text("dl")
    assert all(word in about for word in (troubled.report.platform, "torch 2", "Seed\n3"))

    heads = page.locator("#matrix th").all_inner_texts()
    row = page.locator("#matrix tr", has_text="qwen2")
    classes = [cell.get_attribute("class") for cell in row.locator("td").all()]
    cells = dict(zip(heads, classes, strict=True))
    assert cells["static int input"] == "share failed"
    assert cells["dynamic int input"] == "share passed"

    failure = page.locator("article", has_text=WRONG)
    assert failure.locator(".layer").inner_text() == "model.layers.0.self_attn.v_proj"
    assert failure.locator(".positions circle.over").count() > 5
    layers = failure.locator(".layers")
    bound, over = (layers.locator(name).bounding_box() for name in (".bound", "circle.over"))
    others = [dot.bounding_box()["y"] for dot in layers.locator("circle:not(.over)").all()]
    assert over["y"] < bound["y"] < min(others)

    assert MARKUP in page.inner_text("article[data-outcome=expected]")
    assert page.locator("img, script").count() == 0
    details = page.locator("[id='types-qwen2-fp32-tp2']")
    assert not details.is_visible()
    row.locator("a").click()
    assert "cpu_w8a8" in details.inner_text()
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert requests == [url]


@pytest.fixture(scope="module")
def vendor(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    plugin = install(ROOT / "examples/vendor", folder)
    # These have a tied head, a quantized one, the vendor's kernel, and float layers.
    cases = (
        "types-qwen2-fp32-tp2 or schemes-qwen2-bf16-tp2 or example_int8 or control-qwen2-fp32-tp2"
    )
    check = '--engine-arg=worker_extension_cls="tests.support.vendor.ExpectsExampleVendor"'
    return conformance([site, plugin], folder, "-k", cases, "--controls", check)


@pytest.mark.full
def test_the_example_vendor_passes(vendor):
    assert vendor.returncode == 0
    assert re.search(
        r"Only \d+ of the \d+ tests were chosen. Workloads not compared: long", vendor.stdout
    )
    assert 'class="partial"' in (vendor.folder / "report.html").read_text(encoding="utf-8")
    assert {result.outcome for result in vendor.report.tests.values()} == {"passed"}
    assert "test_kernels[kernels-llama-bf16-tp1_example_int8]" in vendor.report.tests
    for case in ("types-qwen2-fp32-tp2", "schemes-qwen2-bf16-tp2"):
        assert any("example_int8" in ran for ran in vendor.report.engines[case].kernels.values())


@pytest.mark.full
def test_compare_on_two_real_reports(vendor, troubled, capsys):
    assert main(["compare", str(vendor.folder), str(vendor.folder / "report.json")]) == 0
    assert main(["compare", str(vendor.folder), str(troubled.folder)]) == 1
    printed = capsys.readouterr().out
    assert f"{WRONG}: model.layers.0.self_attn.v_proj" in printed
    assert "example_int8 + portable -> cpu_w8a8 + portable" in printed


LEAKY = """
def pytest_runtest_call(item):
    print(item.config.option.engine_arg)
    raise ValueError(item.config.option.engine_arg)
"""


@pytest.mark.full
def test_the_shards_of_a_real_run_make_its_report(site, tmp_path):
    (tmp_path / "known.toml").write_text('[[expect]]\ntests="test_refusal[*"\nreason="None."')
    tests = "-k", "test_a_new_rel or control-qwen3-fp32-tp2 or logits[types-qwen3-fp32-tp2]"
    for index, more in (1, "--numprocesses=1"), (2, "-ra"):
        options = f"--shard={index}/2", "--controls", "--expect=known.toml", more
        run = conformance([site], tmp_path, *tests, *options)
        assert (run.returncode, f"only shard {index}/2" in run.stdout) == (0, True)
        shutil.move(run.folder, tmp_path / f"shards/{index}")
    assert main(["merge", f"{tmp_path}/shards", f"--report={tmp_path}/whole"]) == 0
    whole = load(tmp_path / "whole")
    assert [result.outcome for result in whole.tests.values()] == ["passed"] * 3
    assert (len(whole.engines), whole.stale) == (2, [])


def test_a_run_that_skips_every_engine_case_fails(site, tmp_path):
    (tmp_path / "all.toml").write_text('[[expect]]\ntests="*[*"\nreason="No device."\nrun=false')
    run = conformance([site], tmp_path, "--expect=all.toml", "-k", "test_control or test_a_new_rel")
    assert "1 passed" in run.stdout
    assert "this run proves nothing" in run.stdout
    assert run.returncode == 1


@pytest.mark.full
def test_a_mistyped_case_or_platform_is_named_once(site, tmp_path):
    run = conformance([site], tmp_path, "--platform=NPUPlatform", "-k", "control")
    assert (run.returncode, len(run.report.tests)) == (1, 1)
    assert "--platform is NPUPlatform, but this is vLLM" in run.stdout
    run = conformance([site], tmp_path, "-k", "types-qwen2-fp23")
    assert (run.returncode, "FAILED: no test matches." in run.stdout) == (1, True)


def test_an_option_of_the_benchmarks_takes_its_value_as_the_next_word(site, tmp_path):
    command = [site / "bin/brevitas-vllm", "benchmarks", "--against", "absent.json"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2
    assert "absent.json" in run.stderr
    assert "belongs to no option" not in run.stderr


def test_a_run_that_cannot_begin_keeps_the_earlier_report_as_outdated_and_runs_no_stray_code(
    site, tmp_path
):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/conftest.py").write_text("open('ran', 'w')")
    shutil.copy(FROZEN_REPORT, tmp_path / "report.json")
    for words, cause in [("model", "belongs to no option"), ("--checkpoint model", "config.json")]:
        command = [site / "bin/brevitas-vllm", "conformance", *words.split(), "--report=."]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (run.returncode, cause in run.stderr) == (2, True)
    assert {path.name for path in tmp_path.iterdir()} == {
        "model",
        "report.json",
        "report.json.outdated",
    }
    assert main(["compare", str(FROZEN_REPORT), str(tmp_path)]) == 2


def test_no_secret_is_in_what_the_suite_prints_or_writes(site, tmp_path):
    (tmp_path / "leaky.py").write_text(LEAKY)
    options = "--engine-arg=hf_token=tok3n-0f-m1ne", "-p", "leaky", "-k", "test_a_new_rel"
    run = conformance([site, tmp_path], tmp_path, *options)
    assert "FAILED: 1 of 1" in run.stdout
    for text in (run.stdout + run.stderr, *(file.read_text() for file in run.folder.iterdir())):
        assert "[hidden]" in text
        assert "0f-m1ne" not in text
