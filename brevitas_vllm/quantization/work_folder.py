"""The folder beside the output in which a preset keeps its solved layers, so that it can resume."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import RefusedError
from ..utils.printing import print_lines

_LOCK, _LAYERS, _KEY_DIGITS = "lock", "layers", 12


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if another run has the folder. A killed run's lock is released."""
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # Some cluster disks have no locks.
            pass
        # A run that has just finished may have removed the file since it was opened.
        if not os.fstat(lock.fileno()).st_nlink:
            raise BlockingIOError
        yield


def _is_own_folder(path: Path) -> bool:
    """Its name can be foreseen, so another user of a shared folder could have put layers there."""
    return (
        path.is_dir()
        and not path.is_symlink()
        and os.access(path, os.W_OK | os.X_OK)
        and (path.stat().st_uid in (os.getuid(), path.parent.stat().st_uid))
    )


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Removes what runs with other settings have left for this output, unless they still run."""
    name = re.compile(rf"{re.escape(prefix)}[0-9a-f]{{{_KEY_DIGITS}}}")
    for left in (path for path in parent.iterdir() if name.fullmatch(path.name)):
        if _is_own_folder(left) and (left / _LOCK).is_file():
            with contextlib.suppress(OSError), _locked(left):
                shutil.rmtree(left)


@contextlib.contextmanager
def work_folder(output: Path, settings: Mapping[str, object]) -> Iterator[Path]:
    """Yields a folder that only runs with these `settings` get, and only one run at a time.

    It is removed on success. After a failure it stays, unless it is empty.
    """
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    parent, prefix = output.resolve().parent, f".{output.resolve().name}.work-"
    folder = parent / f"{prefix}{key[:_KEY_DIGITS]}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_own_folder(folder):
        raise RefusedError(f"{folder} is not a folder of yours. Remove it, or name another output.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder))
        except BlockingIOError:
            raise RefusedError(
                f"Another run is writing {output} with the same settings. Wait for it, or name "
                "another output."
            ) from None
        (layers := folder / _LAYERS).mkdir(exist_ok=True)
        if any(layers.iterdir()):
            print_lines([f"Resuming from the solved layers in {folder}."], sys.stderr)
        try:
            yield layers
        except BaseException:
            if layers.is_dir() and any(layers.iterdir()):
                stay = f"The solved layers stay in {folder}. Run the same command to resume."
                print_lines([stay], sys.stderr)
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        # The checkpoint is complete, so a file that a network disk still holds open is no failure.
        shutil.rmtree(folder, ignore_errors=True)
    _remove_abandoned(parent, prefix)
