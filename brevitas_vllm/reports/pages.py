"""Writes a report's files. Whatever came from a run is escaped, so that it stays text."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from ..utils.secrets import without_secrets
from . import plot, summary
from .folder import ReportFiles
from .junit import junit_xml
from .op_map import op_map
from .schema import RECORD, SuiteReport

FILES = ReportFiles(
    {
        RECORD: r'\s*\{\s*"format_version": ?\d+,\s*"date":[^{]*"seconds":[^{]*"seed":',
        "report.html": r'\s*<!doctype html>.*(<title>[\w ]+: |content=")brevitas-vllm \w+',
        "summary.md": "## brevitas-vllm (conformance|verify)",
        "junit.xml": r'.{0,200}<testsuite name="brevitas-vllm"',
    }
)
_PAGES = "report.html", "summary.md"
FAILURES = "failures"  # the folder for the files that `replay` runs


def _in_markdown(value: object) -> str:
    """One line with no markup. Code spans also keep GitHub from linking a URL or a name."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _percent(share: float) -> str:
    if share == float("inf"):
        return "not exact"
    return f"{share:.0%}" if share <= 1 else f"{share:.3g}\N{MULTIPLICATION SIGN}"


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"code": _in_markdown, "percent": _percent}
    return environment


def render(report: SuiteReport, page: str) -> str:
    handlers = {name for engine in report.engines.values() for name in engine.handlers}
    margins = summary.margins(report)
    template = f"verify{Path(page).suffix}" if report.verified else page
    return (
        templates()
        .get_template(f"{template}.jinja")
        .render(
            report=report,
            summary=summary,
            plot=plot,
            op_map=op_map,
            handlers=sorted(handlers, key=lambda name: (name.endswith("input"), name)),
            margins=margins,
            dtypes=sorted({dtype for shares in margins.values() for dtype in shares}),
        )
    )


def write(report: SuiteReport, folder: Path) -> None:
    report = SuiteReport.model_validate(without_secrets(report.model_dump()))
    texts = {RECORD: report.model_dump_json(exclude_none=True), "junit.xml": junit_xml(report)}
    FILES.write(folder, texts | {page: render(report, page) for page in _PAGES})
