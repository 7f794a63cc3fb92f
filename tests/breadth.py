"""The hooks behind `--full` and the `breadth` marker, for both conftest files."""

from contextlib import suppress
from fnmatch import fnmatchcase

import torch


def pytest_addoption(parser):
    # Without `--confcutdir`, tests/gpu loads both conftest files, and so adds the option twice.
    with suppress(ValueError):
        parser.addoption("--full", action="store_true", help="run every case of `breadth` tests")


def _is_always_run(item):
    marker = item.get_closest_marker("breadth")
    return not marker or any(fnmatchcase(item.callspec.id, pattern) for pattern in marker.args)


def pytest_collection_modifyitems(config, items):
    # Only a GPU shows whether the kernels are right on one, so no case is left out there.
    if not (config.option.full or torch.cuda.is_available()):
        config.hook.pytest_deselected(items=[item for item in items if not _is_always_run(item)])
        items[:] = filter(_is_always_run, items)
