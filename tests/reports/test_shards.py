"""The reports of a run's shards, taken together."""

import json

import pytest

from brevitas_vllm.cli import main
from brevitas_vllm.reports.schema import load
from brevitas_vllm.utils.shards import share_of
from tests.support import FROZEN_REPORT


@pytest.mark.parametrize("count", [1, 3, 50])
def test_each_unit_is_in_one_shard_and_the_loads_are_even(count):
    costs = {str(number): 1 + number % 5 for number in range(40)}
    shares = [share_of(costs, index + 1, count) for index in range(count)]
    assert sorted(unit for share in shares for unit in share) == sorted(costs)
    loads = [sum(map(costs.get, share)) for share in shares]
    assert max(loads) - min(loads) <= max(costs.values())


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b"])
def test_a_bad_shard_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["conformance", f"--shard={text}"])
    assert "is no shard from 1/N to N/N" in capsys.readouterr().err


def write_shards(folder, change=lambda second: None):
    """The frozen report in two: its engine case, and the rest."""
    whole = json.loads(FROZEN_REPORT.read_bytes())
    for index in 1, 2:
        tests = {n: x for n, x in whole["tests"].items() if ("place" in x) == (index == 1)}
        own = whole | {"tests": tests, "shard": {"index": index, "count": 2, "selection": "a"}}
        if index == 2:
            own |= {"engines": {}, "platform": None, "versions": dict(own["versions"])}
            change(own)
        (folder / str(index)).mkdir(parents=True)
        (folder / f"{index}/report.json").write_text(json.dumps(own))
    return str(folder)


def test_merged_shards_are_the_whole_run(tmp_path, capsys):
    shards = write_shards(tmp_path / "shards")
    assert "only shard 1/2" in load(tmp_path / "shards/1").verdict
    assert main(["merge", shards, f"--report={tmp_path}/whole"]) == 0
    whole, merged = load(FROZEN_REPORT), load(tmp_path / "whole")
    assert merged == whole.model_copy(update={"seconds": 2 * whole.seconds})
    assert whole.verdict in capsys.readouterr().out
    assert main(["merge", f"{shards}/1", f"{shards}/2/report.json"]) == 0
    assert main(["compare", str(FROZEN_REPORT), shards]) == 0
    assert main(["compare", str(FROZEN_REPORT), f"{shards}/1"]) == 2


@pytest.mark.parametrize(
    ("change", "status", "printed"),
    [
        (lambda r: next(iter(r["tests"].values())).update(outcome="failed"), 1, "fail"),
        (lambda r: r.update(finished=False), 1, "did not finish"),
        (lambda r: r["shard"].update(index=1), 2, "are both shard 1/2"),
        (lambda r: r["shard"].update(count=3), 2, "other numbers of shards"),
        (lambda r: r["shard"].update(selection="b"), 2, "other tests to divide"),
        (lambda r: r.update(shard=None), 2, "without --shard"),
        (lambda r: r.update(suite="b"), 2, "other releases"),
        (lambda r: r.update(arguments=["--seed=1"]), 2, "other options"),
        (lambda r: r["versions"].update(vllm="9"), 2, "other versions"),
        (lambda r: r["versions"].update({"vllm-acme": "1"}), 2, "other versions"),
        (lambda r: r.update(platform="Acme"), 2, "ran on Acme and on"),
    ],
)
def test_shards_that_make_no_passing_run(tmp_path, capsys, change, status, printed):
    shards = write_shards(tmp_path, change)
    for command in ["merge", shards], ["compare", str(FROZEN_REPORT), shards]:
        assert main(command) == status
        assert printed in "".join(capsys.readouterr())


def test_an_earlier_whole_report_does_not_stand_for_the_shards_beside_it(tmp_path, capsys):
    (tmp_path / "report.json").write_bytes(FROZEN_REPORT.read_bytes())
    assert main(["compare", str(FROZEN_REPORT), write_shards(tmp_path)]) == 2
    assert "has a report of its own, and a shard's" in capsys.readouterr().err


def test_a_shard_that_is_missing_or_outdated_is_named(tmp_path, capsys):
    shards = write_shards(tmp_path)
    assert main(["merge", f"{shards}/1"]) == 2
    assert "Shard 2/2 has no report" in capsys.readouterr().err
    assert main(["merge", shards, f"--report={shards}"]) == 2
    assert "has the shards" in capsys.readouterr().err
    (tmp_path / "2/report.json.outdated").touch()
    for command in ["merge", shards], ["compare", str(FROZEN_REPORT), shards]:
        assert main(command) == 2
        assert "ended without a report" in capsys.readouterr().err
