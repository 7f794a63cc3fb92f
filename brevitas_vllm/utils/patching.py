"""Temporary changes to attributes and to the environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def replaced_attributes(owner: object, **values: object) -> Iterator[None]:
    """Set attributes of a module, class or instance for the length of a `with` block."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables. Afterwards, also undo any changes that the block itself made."""
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)
