"""What the commands share for printing, and for writing a checkpoint."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from ..utils.text import printable


def print_lines(lines: Iterable[object]) -> None:
    print(*(printable(str(line), keep="") for line in lines), sep="\n", flush=True)


def wrote(folder: Path) -> list[str]:
    from ..checkpoint.float_share import float_share
    from ..checkpoint.headers import CheckpointHeaders

    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    share = float_share(CheckpointHeaders(folder))
    return [f"Wrote {folder} ({size / 1e6:.1f} MB).", *share.lines()]


def add_output_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    command.add_argument(
        "--overwrite", action="store_true", help="replace the checkpoint in DIR, once this is done"
    )
