"""The hooks behind `--full` and the marker `full`, for both conftest files.

A test is in the default tier unless it has the marker. `full(but=[...])` leaves the cases whose ids
match one of these patterns in the default tier.
"""

from contextlib import suppress
from fnmatch import fnmatchcase

import pytest


def pytest_addoption(parser):
    # Without `--confcutdir`, the Triton tests load both conftest files, and add the option twice.
    with suppress(ValueError):
        parser.addoption("--full", action="store_true", help="also run the tests of the full tier")


def _is_default(item):
    marker = item.get_closest_marker("full")
    return not marker or any(fnmatchcase(item.callspec.id, x) for x in marker.kwargs.get("but", ()))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.full:
        config.hook.pytest_deselected(items=[item for item in items if not _is_default(item)])
        items[:] = filter(_is_default, items)
