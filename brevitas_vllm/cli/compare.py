"""`brevitas-vllm compare`."""

import argparse
from pathlib import Path
from typing import Any

from ..utils.printing import print_lines
from ..utils.secrets import remember

_RUN = "a report.json, its folder, or a folder with one for each shard"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("compare", help="list what changed between two reports")
    parser.add_argument("old", type=Path, metavar="OLD", help=_RUN)
    parser.add_argument("new", type=Path, metavar="NEW", help=_RUN)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..reports.compare import compare
    from ..reports.shards import load_run, records_at, require_current

    require_current(records_at(options.new))
    old, new = load_run(options.old), load_run(options.new)
    # An earlier release wrote secrets into its reports.
    remember([old.arguments, new.arguments])
    sections = compare(old, new)
    for section in sections:
        print_lines([f"{section.title} ({len(section.lines)}):"])
        print_lines(f"  {line}" for line in section.lines)
    regressions = [section.title.lower() for section in sections if section.is_regression]
    print_lines([f"REGRESSION: {'; '.join(regressions)}." if regressions else "No regression."])
    return int(bool(regressions))
