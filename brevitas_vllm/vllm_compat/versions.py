"""Which releases of vLLM the plugin works with."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import RefusedError
from ..utils.packages import installed

OLDEST_VLLM = Version("0.34")
# What vLLM calls itself when it is built from a clone without tags.
_UNTAGGED = Version("0.2")


def too_old(vllm: str) -> str | None:
    """What to tell someone who has this release, if it cannot work."""
    if not _UNTAGGED <= Version(Version(vllm).base_version) < OLDEST_VLLM:
        return None
    return (
        f"vLLM {vllm} is too old: brevitas-vllm needs {OLDEST_VLLM} or later, whose model runner "
        "and expert layers it builds on. Upgrade vLLM."
    )


def is_release() -> bool:
    """A build between two releases may have the names of either."""
    version = Version(installed("vllm") or "0")
    return version >= _UNTAGGED and not version.is_devrelease


def is_among(releases: str) -> bool:
    """Whether the installed vLLM is, given as in "<0.36". An untagged build counts as newest."""
    release = Version(Version(installed("vllm") or "0").base_version)
    return (release if release >= _UNTAGGED else Version("9999")) in SpecifierSet(releases)


def require_vllm() -> None:
    if (vllm := installed("vllm")) is None:
        raise RefusedError("vLLM is not installed. Install the `serve` extra, or your own build.")
    if problem := too_old(vllm):
        raise RefusedError(problem)
