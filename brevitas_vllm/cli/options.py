"""Kinds of option that several commands have."""

import argparse
from pathlib import Path
from typing import Any

TEXT = "a text file, JSON Lines, a table, or a data set as NAME[:CONFIG[:SPLIT]]"
LIST: dict[str, Any] = {
    "type": lambda text: list(filter(None, map(str.strip, text.split(",")))),
    "action": "extend",
    "default": [],
    "metavar": "LIST",
}


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is no whole number from 0 on")
    return int(text)


def add_text_options(parser: Any, about: str) -> None:
    parser.add_argument("--text", metavar="FILE", help=about)
    parser.add_argument(
        "--text-field", metavar="NAME", help="of a record in FILE (default: text, or messages)"
    )


def add_output_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    command.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the checkpoint in DIR once this is done, and keep your other files there",
    )
