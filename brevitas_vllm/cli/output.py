"""What the commands share for printing, and for writing a checkpoint."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from ..utils.secrets import hidden
from ..utils.text import printable


def print_lines(lines: Iterable[object]) -> None:
    print(*(printable(hidden(str(line)), keep="") for line in lines), sep="\n", flush=True)


def wrote(folder: Path) -> list[str]:
    from ..checkpoint.float_share import float_share
    from ..checkpoint.headers import CheckpointHeaders
    from ..checkpoint.written_files import written_bytes

    size = written_bytes(folder)
    share = float_share(CheckpointHeaders(folder))
    return [f"Wrote {folder} ({size / 1e6:.1f} MB).", *share.lines()]


def add_output_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    command.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the checkpoint in DIR once this is done, and keep your other files there",
    )
