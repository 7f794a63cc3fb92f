"""`brevitas-vllm merge`."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..utils.printing import print_lines


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("merge", help="make one report of the reports of a run's shards")
    parser.add_argument(
        "shards", nargs="+", type=Path, metavar="SHARDS", help="their reports, or a folder of them"
    )
    parser.add_argument("--report", type=Path, metavar="DIR", help="write the whole report there")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..reports import pages, terminal
    from ..reports.shards import joined, records_at, require_current

    records = [record for path in options.shards for record in records_at(path)]
    if options.report:
        # There, it would replace a shard's report, or later be read in place of newer shards.
        if any(options.report.resolve() in record.resolve().parents[:2] for record in records):
            raise RefusedError(f"{options.report} has the shards. Give --report another folder.")
        pages.FILES.prepare(options.report)
    require_current(records)
    report = joined(records)
    if options.report:
        pages.write(report, options.report)
    print_lines(terminal.lines(report))
    return int(bool(report.problem))
