"""`brevitas-vllm conformance` and `benchmarks`, which run pytest on the installed packages."""

import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..utils.secrets import hidden

_SUITES = {
    "conformance": "prove that this vLLM computes what Brevitas does",
    "benchmarks": "time the kernels and the engine",
}
_NEEDED = "brevitas", "hypothesis", "pytest", "pytest_benchmark", "xdist"
# Maps pytest's exit status to ours. Any other, as when no test was found, is a failed check.
_STATUS = {0: 0, 4: 2}


def _options(suite: str) -> dict[str, dict[str, Any]]:
    return dict(import_module(f"brevitas_vllm_{suite}.options").OPTIONS)


def add_parser(commands: Any) -> None:
    """pytest parses the options itself. They are added here only so that `--help` lists them."""
    epilog = "Any other argument goes to pytest, such as -k WORDS or -x."
    for suite, about in _SUITES.items():
        parser = commands.add_parser(suite, help=about, epilog=epilog, allow_abbrev=False)
        for flag, settings in _options(suite).items():
            parser.add_argument(flag, **settings)
        parser.set_defaults(suite=suite)


def _hide_secrets(report: Any) -> None:
    """In what pytest prints of a test: its traceback or reason to skip, and its captured output."""
    report.sections = [(title, hidden(text)) for title, text in report.sections]
    if isinstance(report.longrepr, tuple):
        report.longrepr = (*report.longrepr[:2], hidden(report.longrepr[2]))
    elif report.longrepr and (text := hidden(report.longreprtext)) != report.longreprtext:
        report.longrepr = text


def _with_values_attached(suite: str, arguments: Sequence[str]) -> Iterator[str]:
    """Before conftest.py has added an option, pytest would take its separate value for a path.

    The benchmarks also run uninstalled, so they cannot name a plugin that adds theirs earlier.
    """
    options, words = _options(suite), iter(arguments)
    for word in words:
        settings = options.get(word, {})
        takes_one = "metavar" in settings and "nargs" not in settings
        yield "=".join([word, *islice(words, takes_one)])


def run(suite: str, arguments: Sequence[str]) -> int:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise RefusedError(f"{missing[0]} is not installed. Install the `conformance` extra.")
    import pytest

    # Name the folder itself, because with --pyargs pytest would load conftest.py too late.
    folder = Path(import_module(f"brevitas_vllm_{suite}").__path__[0])
    # By default, Hypothesis would leave its cache in the user's working directory.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "brevitas-vllm")
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache / "hypothesis"))

    class NoOtherPaths:
        """pytest would take a stray word for a folder of tests, and run any conftest.py in it."""

        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
            if stray := early_config.known_args_namespace.file_or_dir[1:]:
                raise pytest.UsageError(f"{stray[0]} belongs to no option; see --help.")

    class NoSecrets:
        @pytest.hookimpl(wrapper=True)
        def pytest_cmdline_parse(self) -> Any:
            try:
                return (yield)
            except pytest.UsageError as error:
                raise pytest.UsageError(*(hidden(str(line)) for line in error.args)) from None

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            _hide_secrets(report)

    own = [str(folder), f"--config-file={folder / 'pytest.ini'}"]
    words = [*own, *_with_values_attached(suite, arguments)]
    status = pytest.main(words, [NoOtherPaths(), NoSecrets()])
    return _STATUS.get(status, 1)
