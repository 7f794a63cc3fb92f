"""`--report` replaces only our own files, and `compare` takes only reports of the same thing."""

import json
import resource
import shutil
from xml.etree import ElementTree

import pytest

from brevitas_vllm.cli import main
from brevitas_vllm.evaluation import page
from brevitas_vllm.evaluation.schema import EvaluationReport
from brevitas_vllm.lockstep.failure_file import load_failure
from brevitas_vllm.reports import pages
from brevitas_vllm.reports.junit import junit_xml
from brevitas_vllm.reports.schema import CONFIG_TEST, load
from brevitas_vllm.verification.diagnosis import save_failure
from brevitas_vllm.verification.verify import verify
from tests.support import FROZEN, FROZEN_REPORT

TOKEN = "a-token-of-this-test"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def evaluation():
    return EvaluationReport.model_validate_json(
        (FROZEN / "1-evaluation/evaluation.json").read_text()
    )


WRITERS = {
    "verify": lambda folder: pages.write(load(FROZEN_REPORT), folder),
    "evaluate": lambda folder: page.write_evaluation(evaluation(), folder, 5),
}
NAMES = [("verify", name) for name in pages.FILES.signatures]
NAMES += [("evaluate", name) for name in page.FILES.signatures]


@pytest.mark.parametrize(("command", "name"), NAMES)
def test_a_file_of_the_users_is_refused_by_name(tmp_path, capsys, command, name):
    (tmp_path / name).write_text('{"about": "brevitas-vllm conformance"}')
    before = contents(tmp_path)
    assert main([command, str(tmp_path / "none"), "--report", str(tmp_path)]) == 2
    assert f"{name} is not from a report" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", WRITERS)
def test_an_earlier_report_stays_marked_until_its_successor_is_there(tmp_path, capsys, command):
    WRITERS[command](tmp_path)
    before = contents(tmp_path)
    assert main([command, str(tmp_path / "none"), "--report", str(tmp_path)]) == 2
    assert "config.json" in capsys.readouterr().err
    (marker,) = contents(tmp_path).keys() - before.keys()
    assert marker.endswith(".json.outdated")
    assert contents(tmp_path).items() > before.items()
    WRITERS[command](tmp_path)
    assert contents(tmp_path) == before


def test_a_gate_does_not_take_an_earlier_pass(tmp_path, capsys):
    WRITERS["verify"](tmp_path)
    pages.FILES.prepare(tmp_path)
    for new in tmp_path, tmp_path / "report.json":
        assert main(["compare", str(FROZEN_REPORT), str(new)]) == 2
        assert "ended without a report" in capsys.readouterr().err
    assert main(["compare", str(tmp_path), str(FROZEN_REPORT)]) == 0


def test_a_report_that_cannot_be_written_whole_replaces_nothing(tmp_path):
    WRITERS["verify"](tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max(map(len, before.values()))
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pages.write(load(FROZEN_REPORT).model_copy(update={"seed": 7}), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    (tmp_path / "summary.md").write_text("mine")
    with pytest.warns(UserWarning, match="summary.md.kept"):
        WRITERS["verify"](tmp_path)
    assert (tmp_path / "summary.md.kept").read_text() == "mine"


def test_a_failure_file_replaces_only_a_failure_file(tmp_path):
    op = load_failure(FROZEN / "1-failures/norm.safetensors")
    (tmp_path / "short.safetensors").write_text("mine")
    for _ in range(2):
        assert save_failure(op, tmp_path, "short") == tmp_path / "short-2.safetensors"
    assert contents(tmp_path).keys() == {"short.safetensors", "short-2.safetensors"}
    assert (tmp_path / "short.safetensors").read_text() == "mine"


def test_junit_fails_a_run_that_proves_nothing():
    xml = junit_xml(load(FROZEN_REPORT).model_copy(update={"finished": False}))
    assert "did not finish" in ElementTree.fromstring(xml).find(".//failure").text


def test_an_evaluation_has_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    report = evaluation().model_copy(update={"not_served": {"w4": f"401 for {TOKEN}"}})
    page.write_evaluation(report, tmp_path, 5)
    assert all(b"401 for [hidden]" in data for data in contents(tmp_path).values())


@pytest.fixture(scope="module")
def saved(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    arguments = {"hf_token": TOKEN, "additional_config": {"store": {"password": TOKEN[::-1]}}}
    assert verify(exported, workloads=["short"], engine_args=arguments, report=folder)
    return folder


def test_verify_writes_junit_and_no_secret(saved):
    suite = ElementTree.parse(saved / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite[0].get("name")) == ("0", "verify[short]")
    assert '--engine-arg=hf_token="[hidden]"' in load(saved).arguments
    written = b"".join(contents(saved).values()).decode()
    assert TOKEN not in written
    assert TOKEN[::-1] not in written


@pytest.mark.full
def test_an_edited_config_is_a_failed_test_and_another_checkpoint(saved, folder, tmp_path, capsys):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 50.0
    (folder / "config.json").write_text(json.dumps(config))
    report = shutil.copytree(saved, tmp_path / "report")
    assert not verify(folder, workloads=["short"], report=report)
    assert "rope_theta" in load(report).having("failed")[CONFIG_TEST].message
    assert "rope_theta" in ElementTree.parse(report / "junit.xml").find(".//failure").text
    assert main(["compare", str(saved), str(report)]) == 2
    assert "other weights or another config" in capsys.readouterr().err


def engine(**fields):
    return lambda report: next(iter(report["engines"].values())).update(fields)


def moved(report):
    report["arguments"][1] = "elsewhere"


def at_tp_2(report):
    report["engines"] = {k.replace("tp1", "tp2"): v for k, v in report["engines"].items()}


def of_the_suite(report):
    report["arguments"] = []


def mended_config(report):
    report["tests"][CONFIG_TEST] = {"outcome": "failed"}


EARLIER = engine(checkpoint=None)


@pytest.mark.parametrize(
    ("old", "new", "status", "printed"),
    [
        ([], [moved], 0, "No regression."),
        ([mended_config], [], 0, "No regression."),
        ([], [engine(checkpoint="0" * 32)], 2, "has other weights or another config"),
        ([of_the_suite], [of_the_suite, engine(checkpoint="0")], 2, "checkpoint of checkpoint-"),
        ([engine(adapters=["0"])], [], 2, "with other adapters"),
        ([], [at_tp_2], 2, "the new one of checkpoint-llama-bf16-tp2"),
        ([of_the_suite], [], 2, "the other from `conformance`"),
        ([lambda r: r.update(finished=False)], [], 2, "the old run did not finish"),
        ([lambda r: r.update(tests={})], [], 2, "no test that ran"),
        ([EARLIER], [], 0, "Taken to be the same (1)"),
        ([EARLIER], [moved], 2, "one has no digest"),
        ([EARLIER], [EARLIER, engine(kernels={"other": ["portable"]})], 2, "other schemes"),
    ],
)
def test_compare_needs_the_same_checkpoint(saved, tmp_path, capsys, old, new, status, printed):
    for name, changes in ("old", old), ("new", new):
        report = json.loads((saved / "report.json").read_bytes())
        for change in changes:
            change(report)
        (tmp_path / name).write_text(json.dumps(report))
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == status
    assert printed in "".join(capsys.readouterr())
