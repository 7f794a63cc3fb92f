"""What `quantize` and `convert` say of the checkpoint that they have written."""

from pathlib import Path

from .float_share import float_share
from .headers import CheckpointHeaders
from .written_files import written_bytes


def wrote(folder: Path) -> list[str]:
    size = written_bytes(folder)
    share = float_share(CheckpointHeaders(folder))
    return [f"Wrote {folder} ({size / 1e6:.1f} MB).", *share.lines()]
