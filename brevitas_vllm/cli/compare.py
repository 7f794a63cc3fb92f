"""`brevitas-vllm compare`."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..utils.secrets import remember
from .output import print_lines


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("compare", help="list what changed between two reports")
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..reports.compare import compare
    from ..reports.folder import outdated_marker
    from ..reports.schema import load, record_at

    if (marker := outdated_marker(record_at(options.new))).exists():
        raise RefusedError(
            f"The latest run into {marker.parent} ended without a report, as {marker.name} shows, "
            "so the report there is of an earlier run. Run it again."
        )
    old, new = load(options.old), load(options.new)
    # An earlier release wrote secrets into its reports.
    remember([old.arguments, new.arguments])
    sections = compare(old, new)
    for section in sections:
        print_lines([f"{section.title} ({len(section.lines)}):"])
        print_lines(f"  {line}" for line in section.lines)
    regressions = [section.title.lower() for section in sections if section.is_regression]
    print_lines([f"REGRESSION: {'; '.join(regressions)}." if regressions else "No regression."])
    return int(bool(regressions))
