"""A pytest plugin that writes each test's outcome at once, so that a killed run keeps them.

pytest writes its own reports only at the end, which a process that hangs on a GPU never reaches.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Entry:
    stage: str
    tiles: str  # a digest of those in use, since a test says nothing about any others
    test: str
    outcome: str
    seconds: float
    report: str


def read(file: Path) -> list[Entry]:
    """The latest entry of each test in each stage. A last line that was cut short is left out."""
    lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
    entries = (Entry(**json.loads(line)) for line in lines)
    return list({(entry.stage, entry.test): entry for entry in entries}.values())


def write(file: Path, entries: list[Entry], mode: str = "w") -> None:
    with file.open(mode, encoding="utf-8") as stream:
        stream.writelines(json.dumps(asdict(entry)) + "\n" for entry in entries)


class _Journal:
    def __init__(self, config: pytest.Config) -> None:
        file, self._stage, self._tiles = config.option.journal
        self._file, self._is_worker = Path(file), hasattr(config, "workerinput")
        # The file grows while the tests run, and all of xdist's workers must collect the same ones.
        self._done = (
            config.workerinput["done"]
            if self._is_worker
            else [x.test for x in read(self._file) if x.stage == self._stage]
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node) -> None:
        node.workerinput["done"] = self._done

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list) -> None:
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self._done])
        items[:] = (item for item in items if item.nodeid not in self._done)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (report.when == "call" or not report.passed):
            result = report.outcome, round(report.duration, 2), report.longreprtext
            write(self._file, [Entry(self._stage, self._tiles, report.nodeid, *result)], "a")


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "add each outcome to FILE, and leave out the tests that it has for this stage"
    parser.addoption("--journal", type=json.loads, metavar='["FILE", "STAGE", "TILES"]', help=about)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Journal(config))
