"""Runs the installed suite or benchmarks under pytest, from any folder."""

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from .errors import RefusedError

_NEEDED = "brevitas", "hypothesis", "pytest", "pytest_benchmark", "xdist"
# Anything else of pytest's, such as an internal error or no test found, is a failed check.
_STATUS = {0: 0, 4: 2}


def add_options(parser: argparse.ArgumentParser, suite: str) -> None:
    """For `--help`. pytest parses them itself."""
    for flag, settings in import_module(f"brevitas_vllm_{suite}.options").OPTIONS.items():
        parser.add_argument(flag, **settings)


def run(suite: str, arguments: Sequence[str]) -> int:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise RefusedError(f"{missing[0]} is not installed. Install the `conformance` extra.")
    import pytest

    # By its real folder, since --pyargs would find conftest.py too late.
    folder = Path(import_module(f"brevitas_vllm_{suite}").__path__[0])
    # Or Hypothesis would leave its cache wherever the command was run.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "brevitas-vllm")
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache / "hypothesis"))

    class NoOtherPaths:
        """pytest would take a stray word for a folder of tests, and run any conftest.py in it."""

        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
            if stray := early_config.known_args_namespace.file_or_dir[1:]:
                raise pytest.UsageError(f"{stray[0]} belongs to no option; see --help.")

    own = [str(folder), f"--config-file={folder / 'pytest.ini'}"]
    status = pytest.main([*own, *arguments], [NoOtherPaths()])
    return _STATUS.get(status, 1)
