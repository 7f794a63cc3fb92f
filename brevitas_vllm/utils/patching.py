"""Changes to another library's attributes, and to the environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


def set_attributes(owner: object, **values: object) -> None:
    """Raises for one that `owner` lacks. A plain assignment would add it, and have no effect."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


@contextmanager
def replaced_attributes(owner: object, **values: object) -> Iterator[None]:
    """`set_attributes` of a module, class or instance, for the length of a `with` block."""
    with ExitStack() as undo:
        for name, value in values.items():
            is_own, earlier = name in vars(owner), vars(owner).get(name)
            set_attributes(owner, **{name: value})
            if is_own:
                undo.callback(setattr, owner, name, earlier)
            else:
                undo.callback(delattr, owner, name)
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
