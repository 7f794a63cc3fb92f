"""The table of kernels and `--compare`, in real runs with planted kernels."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import history
from brevitas_vllm.vllm_compat.contracts.reference_methods import METHODS_RELEASES
from brevitas_vllm.vllm_compat.versions import is_among
from tests.benchmarks.running import ENGINES, pytest_without
from tests.support import ROOT
from tests.support.kernels import planted_offers

pytestmark = pytest.mark.full
with_methods = pytest.mark.skipif(not is_among(METHODS_RELEASES), reason="vLLM is too old")
ONE_TOKEN = "not -16] and not -256]"


def install_offers(folder):
    (info := folder / "acme-1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    lines = []
    for group, names in planted_offers.ENTRY_POINTS.items():
        lines += [f"[{group}]", *(f"{x} = {planted_offers.__name__}:{x}" for x in names)]
    (info / "entry_points.txt").write_text("\n".join(lines))


def rows_of(done):
    table = done.stdout.partition("= kernels on ")[2].partition("An engine chooses")[0]
    return [" ".join(line.split()) for line in table.splitlines()[2:]]


def assert_one_row(done, start, *words):
    (row,) = [row for row in rows_of(done) if row.startswith(f"{start} ")] or [done.stdout]
    assert all(word in row for word in (start, *words)), row


def test_a_packages_kernels_get_rows_and_their_changes_are_shown(tmp_path):
    def run(*options, **environment):
        arguments = "benchmarks", "--kernels", "-k", f"w8a16-o and {ONE_TOKEN}", *options
        return pytest_without(ENGINES, *arguments, PYTHONPATH=str(tmp_path), **environment)

    install_offers(tmp_path)
    done = run(f"--record={tmp_path / 'first.json'}")
    assert done.returncode == 0, done.stdout
    assert_one_row(done, "w8a16 1 * acme_sound", " ms ", "% of ")
    assert_one_row(done, "w8a16 1 cpu_decode", " ms ")
    assert_one_row(done, "w8a16 1 acme_too_large", "WRONG")
    assert_one_row(done, "w8a16 1 acme_crashes", "CANNOT RUN no such instruction")

    # No clock decides this: the baseline says that one kernel was a thousand times as fast.
    first, slowed = history.load(tmp_path / "first.json"), "other[w8a16-o-portable-1]"
    seconds = [each / 1000 for each in first.timings[slowed].seconds]
    first.record(slowed, replace(first.timings[slowed], seconds=seconds))
    done = run(f"--against={first.save(tmp_path)}", **{planted_offers.BREAK: "1"})
    sound = "REGRESSION: kernel[w8a16-o-acme_sound-1]"
    assert f"Note: {slowed} takes " in done.stdout, done.stdout
    assert f"{sound} has gone; its verdict is now: wrong" in done.stdout
    assert f"{sound} no longer chooses acme_sound, but cpu_decode" in done.stdout
    assert done.returncode == 1


@with_methods
def test_each_kernel_in_vllms_registry_gets_a_row(tmp_path):
    install_offers(tmp_path)
    arguments = "benchmarks/test_methods.py", "--kernels", "-k", "ct_fp8_dynamic"
    done = pytest_without((), *arguments, PYTHONPATH=str(tmp_path))
    assert len(rows_of(done)) == 4, done.stdout
    assert_one_row(done, "ct_fp8_dynamic 1 * AcmeWeightOnly", " ms ", "with float-activations")
    assert_one_row(done, "ct_fp8_dynamic 1 ReferenceFp8", " ms ")
    assert_one_row(done, "ct_fp8_dynamic 1 AcmeTooLarge", "WRONG")
    assert_one_row(done, "ct_fp8_dynamic 1 AcmeNeedsAGpu", "CANNOT RUN", "needs a GPU")


@with_methods
@pytest.mark.parametrize(
    ("gpu", "loads"),
    [
        ("H100", {"ct_w8a8": "CutlassInt8LinearKernel", "awq": "TritonW4A16LinearKernel"}),
        (
            "MI300X",
            {"ct_fp8_block": "TritonFp8BlockLinearKernel", "ct_w8a8": "TritonInt8LinearKernel"},
        ),
    ],
)
def test_on_a_simulated_gpu_no_row_fails_for_a_fault_of_ours(gpu, loads):
    command = [sys.executable, "-m", "tests.benchmarks.simulated_methods", gpu]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    errors = json.loads(done.stdout.splitlines()[-1])
    assert all(errors[scheme][kernel] is None for scheme, kernel in loads.items()), done.stdout
    # The selector refuses with a ValueError. The others are for the absent device and its driver.
    allowed = {None, "ValueError", "NotImplementedError", "RuntimeError", "ImportError"}
    assert {x for own in errors.values() for x in own.values()} <= allowed, done.stdout
    if gpu == "H100":
        assert errors["ct_w4a16"]["MacheteLinearKernel"] != "ValueError", done.stdout
