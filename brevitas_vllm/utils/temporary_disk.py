"""Refuses work for which the temporary folder has no room, and names the way out."""

import errno
import os
import shutil
import tempfile

from ..errors import RefusedError

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# An engine keeps its log, its sockets and its compiled code there, before any recording.
ENGINE_BYTES = 32_000_000
# An engine's processes have a TMPDIR of their own, inside the one that this variable names.
USERS_FOLDER_VARIABLE = "_BREVITAS_VLLM_TMPDIR"


def no_room(cause: str) -> RefusedError:
    folder = os.environ.get(USERS_FOLDER_VARIABLE) or tempfile.gettempdir()
    return RefusedError(
        f"The temporary folder {folder} has too little room: {cause}. Set TMPDIR to a folder on a "
        "larger disk."
    )


def check_room(needed: int, what: str) -> None:
    disk = shutil.disk_usage(tempfile.gettempdir())
    # Some network file systems give no size at all.
    if disk.total and disk.free < needed:
        raise no_room(f"{disk.free / 1e6:,.0f} MB are free, and {what} {needed / 1e6:,.0f} MB")
