"""A checkpoint that appears only when it is complete, and replaces only the files of another."""

import contextlib
import fcntl
import filecmp
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import RefusedError
from ..utils.temporary_disk import NO_ROOM
from ..utils.user_files import keep_aside
from .edits import FOUND_BY_NAME
from .files import VISIBLE, read_json
from .headers import INCOMPLETE, INVENTORY
from .schema import EXTRAS
from .written_files import WRITTEN, WrittenFiles, record_written_files

# A checkpoint in another library's format has no `brevitas` folder, so its config.json says this.
CONVERTED_BY = {"converted_by": "brevitas-vllm"}


def _is_ours(folder: Path) -> bool:
    if any((folder / file).is_file() for file in (WRITTEN, EXTRAS, INVENTORY)):
        return True
    try:
        config = read_json(folder / "config.json")
    except RefusedError:
        return False
    # A model that is loaded, changed and saved in float keeps the unknown keys of its config.
    return "quantization_config" in config and CONVERTED_BY.items() <= config.items()


def _needed_input(folder: Path, inputs: Iterable[str | Path | None]) -> Path | None:
    """An input that is the checkpoint in `folder`, or one of its files."""
    written = WrittenFiles(folder)
    paths = (Path(path).resolve() for path in inputs if path and os.path.exists(path))  # noqa: PTH110
    for path in (path for path in paths if path.is_relative_to(folder)):
        name = path.relative_to(folder).as_posix()
        if path == folder or written.was_written(name) or written.has_files_in(name):
            return path
    return None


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
    if needed := _needed_input(real, (*inputs, ".")):
        raise RefusedError(f"Replacing {folder} would delete {needed}. Name another.")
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


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _have_the_same_bytes(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _in_order(folder: Path, written: WrittenFiles, prefix: str = "") -> list[Path]:
    """The user's files move first, and those that make the folder a checkpoint go last.

    Longer names go first, so that a file which was kept aside before keeps its name.
    """
    last = {"config.json": 1, "brevitas": 2, WRITTEN: 3}

    def rank(path: Path) -> tuple[int, bool, int]:
        name = prefix + path.name
        return last.get(name, 0), written.was_written(name), -len(name)

    return sorted(folder.iterdir(), key=rank)


def _would_be_loaded(name: str) -> bool:
    """Under its own name, such a file of the earlier model would become part of the new one."""
    return "/" not in name and any(fnmatchcase(name, each) for each in (*FOUND_BY_NAME, VISIBLE))


def _carry_over(path: Path, to: Path, written: WrittenFiles, name: str) -> None:
    """Moves what is the user's at `path` to `to`, and deletes what is ours."""
    if _is_folder(path):
        has_ours = written.has_files_in(name)
        if not (has_ours or os.path.lexists(to)):
            path.rename(to)
        elif os.path.lexists(to) and not _is_folder(to):
            keep_aside(path, to)
        else:
            to.mkdir(exist_ok=True)
            for child in _in_order(path, written, f"{name}/"):
                _carry_over(child, to / child.name, written, f"{name}/{child.name}")
            path.rmdir()
            if has_ours and not any(to.iterdir()):
                to.rmdir()
    elif written.is_as_written(name) or _have_the_same_bytes(path, to):
        path.unlink()
    elif written.was_written(name) or os.path.lexists(to) or _would_be_loaded(name):
        keep_aside(path, to)
    else:
        path.rename(to)


def _retire(earlier: Path, folder: Path) -> None:
    """Empties the earlier checkpoint's folder into its successor's. This can be run again."""
    written = WrittenFiles(earlier)
    try:
        for path in _in_order(earlier, written):
            _carry_over(path, folder / path.name, written, path.name)
        earlier.rmdir()
    except OSError as error:
        warnings.warn(
            f"{folder} is complete, but some files of the earlier folder are still in {earlier}: "
            f"{error}. Move those that you need, and remove it.",
            stacklevel=2,
        )


def _replace(folder: Path, new: Path, suffix: str) -> None:
    """Renames `new` to `folder`, and moves the user's files over from the folder that was there.

    If the process is killed, whatever had not moved yet is in `<folder>.replaced-<suffix>`.
    """
    earlier = folder.with_name(f"{folder.name}.replaced-{suffix}")
    try:
        if folder.exists():
            # A private folder must stay private, now that it keeps the user's files.
            with contextlib.suppress(OSError):
                shutil.copymode(folder, new)
            folder.rename(earlier)
        new.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
    if earlier.exists():
        _retire(earlier, folder)


def _left_by_a_kill(folder: Path) -> list[Path]:
    name = re.compile(rf"{re.escape(folder.name)}\.replaced-\w{{8}}")
    found = (p for p in folder.parent.iterdir() if name.fullmatch(p.name) and _is_folder(p))
    return [path for path in found if _is_ours(path) or not any(path.iterdir())]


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
                record_written_files(new, unrecorded=INCOMPLETE)
                _flush(new)
                check_target(folder, overwrite)
                (new / INCOMPLETE).unlink()
        except Exception as error:
            # safetensors and tokenizers report the OS error number only in their message.
            found = re.search(r"\(os error (\d+)\)", str(error))
            number = int(found[1]) if found else getattr(error, "errno", None)
            if number is None or not (found or number in NO_ROOM):
                raise
            raise OSError(
                number,
                f"Cannot write {folder}: {os.strerror(number)}. Nothing there has changed. Make "
                "room, or name another place.",
            ) from error
        interrupted = _left_by_a_kill(folder) if overwrite else []
        _replace(folder, new, scratch.rpartition("-")[2])
        for earlier in interrupted:
            _retire(earlier, folder)
