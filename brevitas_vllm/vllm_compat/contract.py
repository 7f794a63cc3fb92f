"""The kinds of contract. Each is about one name of vLLM's, and is also the way to use that name."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, wraps
from typing import Any

from ..utils.patching import replaced_attributes
from . import introspection
from .features import Feature
from .introspection import BY_POSITION, VARIABLE, call_problem, parameters_of, resolve, shown
from .versions import is_among, is_release

_wrapped: set[object] = set()


@dataclass(frozen=True)
class Contract:
    """vLLM has this attribute of a module, or of a class and its instances."""

    feature: Feature
    path: str  # module:Class.attribute
    _: KW_ONLY
    why: str = ""  # For a private name or a patch: why no public interface will do.
    releases: str = ""  # those that have it, such as "<0.36", unless all do

    @property
    def label(self) -> str:
        return self.path.partition(":")[2]

    @property
    def name(self) -> str:
        return self.path.replace(":", ".").rpartition(".")[2]

    def owner(self) -> Any:
        """The module or class that has the name."""
        return resolve(self.path.removesuffix(self.name))

    def _check(self) -> str | None:
        """What has changed. It may also raise, if something that it looks up is gone."""
        is_there = introspection.has_attribute(self.owner(), self.name)
        return None if is_there else f"{self.path} is gone"

    @cached_property
    def _change(self) -> str | None:
        try:
            return self._check()
        except (ImportError, AttributeError) as error:
            return f"{self.path} is gone: {error}"
        except OSError:  # This build has no source files, so only using the name can tell.
            return None

    def holds(self) -> bool:
        return self._change is None

    def is_expected(self) -> bool:
        """This goes by the installed release alone, and imports no vLLM."""
        return not self.releases or is_among(self.releases)

    def problem(self) -> str | None:
        is_needed = not self.releases or (self.is_expected() and is_release())
        return self._change if is_needed else None

    def _holder(self, owner: Any) -> Any:
        """The object that has the attribute, which by default is the class or module of `path`."""
        try:
            owner = self.owner() if owner is None else owner
            getattr(owner, self.name)
        except (ImportError, AttributeError) as error:
            raise self.feature.refusal(f"{self.path} is gone: {error}") from None
        return owner

    def get(self, owner: Any = None) -> Any:
        return getattr(self._holder(owner), self.name)

    def set(self, value: Any, owner: Any = None) -> None:
        setattr(self._holder(owner), self.name, value)

    def replaced(self, value: Any, owner: Any = None) -> AbstractContextManager[None]:
        return replaced_attributes(self._holder(owner), **{self.name: value})

    def wrap(self, wrapper: Callable[..., Any], owner: Any = None) -> None:
        """From now on, a call goes to `wrapper(original, *args, **kwargs)`. It wraps only once."""
        if (key := (self, wrapper, owner)) not in _wrapped:
            original = self.get(owner)
            self.set(wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw)), owner)
            _wrapped.add(key)


class Import(Contract):
    """It can be imported. The suite makes these from our source."""

    @property
    def label(self) -> str:
        return self.path.replace(":", ".")

    def _check(self) -> str | None:
        resolve(self.path)
        return None


class Mention(Contract):
    """The source of this module or class uses the name, which is that of another's attribute."""

    def _check(self) -> str | None:
        is_used = self.name in introspection.names_used_by(self.owner())
        return None if is_used else f"{self.path} is gone"


@dataclass(frozen=True)
class Call(Contract):
    """We call it with these arguments, by position or as `keyword=`."""

    arguments: str

    def _check(self) -> str | None:
        parameters, words = parameters_of(resolve(self.path)), self.arguments.split()
        if parameters is None:
            return None
        named = [word[:-1] for word in words if word.endswith("=")]
        if problem := call_problem(parameters, words[: len(words) - len(named)], named):
            return f"{self.path} has changed: {problem}. It now takes {shown(parameters)}"
        return None


@dataclass(frozen=True)
class Replacement(Contract):
    """We take its place, so it must have just these parameters."""

    parameters: str

    def _check(self) -> str | None:
        found, expected = parameters_of(resolve(self.path)), self.parameters.split()
        if found is not None and [each.name for each in found] != expected:
            return f"{self.path} now takes {shown(found)}, and ours ({', '.join(expected)})"
        return None


@dataclass(frozen=True)
class Override(Contract):
    """Our class overrides this method, and must take all that vLLM may pass to it."""

    ours: str

    @property
    def label(self) -> str:
        return f"{self.ours.partition(':')[2]}.{self.name}"

    def _check(self) -> str | None:
        given = parameters_of(resolve(self.path))
        taken = parameters_of(resolve(f"{self.ours}.{self.name}"))
        if given is None or taken is None:
            return None
        names = [each.name for each in given if each.kind not in VARIABLE]
        slots = [each.name for each in given if each.kind in BY_POSITION]
        by_position = slots[: sum(each.kind in BY_POSITION for each in taken)]
        if call_problem(taken, by_position, names[len(by_position) :]):
            return f"{self.path} now takes {shown(given)}, and ours {shown(taken)}"
        return None


@dataclass(frozen=True)
class Subclass(Contract):
    """Our class implements all the abstract methods of this one."""

    ours: str

    @property
    def label(self) -> str:
        return self.ours.partition(":")[2]

    def _check(self) -> str | None:
        missing = ", ".join(sorted(getattr(resolve(self.ours), "__abstractmethods__", ())))
        return f"{self.path} has new abstract methods: {missing}" if missing else None
