"""A folder that appears only when it is complete, and replaces another only when asked to."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import RefusedError
from .files import read_json
from .headers import INCOMPLETE, INVENTORY
from .schema import EXTRAS

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# A checkpoint in another library's format has no file of ours, so its config.json says this.
CONVERTED_BY = {"converted_by": "brevitas-vllm"}


def _is_ours(folder: Path) -> bool:
    if any((folder / file).is_file() for file in (EXTRAS, INVENTORY)):
        return True
    try:
        config = read_json(folder / "config.json")
    except RefusedError:
        return False
    # A model that is loaded, changed and saved in float keeps the unknown keys of its config.
    return "quantization_config" in config and CONVERTED_BY.items() <= config.items()


def check_target(folder: Path, overwrite: bool = False, *inputs: str | Path | None) -> None:
    """Refuses an output folder that cannot be written or replaced, before hours of work go in.

    `inputs` are the paths that the user gave to be read. Replacing `folder` must not delete them.
    """
    real = folder.resolve()
    above = next(parent for parent in real.parents if parent.exists()) if real.parents else real
    if real.is_mount() or not (above.is_dir() and os.access(above, os.W_OK)):
        raise RefusedError(
            f"Cannot put a folder at {folder}: it is a mount point, or {above} is no folder that "
            "you can write to. Name a new folder inside one that is."
        )
    if real == Path.cwd():
        raise RefusedError(
            f"{folder} is the working directory, and a new folder would take its place. Name one "
            "inside it."
        )
    if not real.exists() or (real.is_dir() and not any(real.iterdir())):
        return
    if not overwrite:
        raise RefusedError(
            f"{folder} exists and is not an empty folder. Name another, or ask for it to be "
            "replaced with --overwrite (overwrite=True in Python)."
        )
    given = (Path(path) for path in (*inputs, ".") if path and os.path.exists(path))  # noqa: PTH110
    if needed := next((path for path in given if path.resolve().is_relative_to(real)), None):
        raise RefusedError(f"Replacing {folder} would delete {needed.resolve()}. Name another.")
    if not _is_ours(real):
        raise RefusedError(
            f"{folder} is not a brevitas-vllm checkpoint, and nothing else is ever replaced. "
            "Remove it yourself, or name another."
        )


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Removes staging folders left by killed writers. A running writer still holds its lock."""
    for left in (path for path in folder.parent.iterdir() if path.name.startswith(prefix)):
        with contextlib.suppress(OSError), (left / "new" / INCOMPLETE).open("r+") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)


def _flush(folder: Path) -> None:
    """Syncs every file, because a network disk may report that it is full only then."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def _replace(folder: Path, new: Path, suffix: str) -> None:
    """Renames `new` to `folder`, and removes the folder that was there.

    If the process is killed between the two renames, the earlier folder survives intact as
    `<folder>.replaced-<suffix>`.
    """
    earlier = folder.with_name(f"{folder.name}.replaced-{suffix}")
    try:
        if folder.exists():
            folder.rename(earlier)
        new.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
    shutil.rmtree(earlier, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a staging folder, which becomes `folder` on success and is removed on failure."""
    check_target(folder, overwrite)
    folder, prefix = folder.resolve(), f".{folder.resolve().name}.partial-"
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        # Write to a subfolder, because only its owner can read the temporary folder itself.
        new = Path(scratch, "new")
        new.mkdir()
        try:
            with (new / INCOMPLETE).open("w") as marker:
                with contextlib.suppress(OSError):  # some cluster disks have no locks
                    fcntl.flock(marker, fcntl.LOCK_EX)
                yield new
                _flush(new)
                check_target(folder, overwrite)
                (new / INCOMPLETE).unlink()
        except Exception as error:
            # safetensors and tokenizers report the OS error number only in their message.
            found = re.search(r"\(os error (\d+)\)", str(error))
            number = int(found[1]) if found else getattr(error, "errno", None)
            if number is None or not (found or number in _NO_ROOM):
                raise
            raise OSError(
                number,
                f"Cannot write {folder}: {os.strerror(number)}. Nothing there has changed. Make "
                "room, or name another place.",
            ) from error
        _replace(folder, new, scratch.rpartition("-")[2])
