"""A report as JUnit XML, for a CI's own view of tests."""

from xml.etree import ElementTree

from ..utils.text import printable
from .schema import CheckResult, SuiteReport

_NAME = "brevitas-vllm"
_TAGS = {"failed": "failure", "expected": "skipped", "skipped": "skipped"}


def junit_xml(report: SuiteReport) -> str:
    tests = dict(report.tests)
    # A CI that reads only this file would otherwise pass a run that proves nothing.
    if report.problem and not report.having("failed"):
        tests["verdict"] = CheckResult(outcome="failed", message=report.verdict)
    tags = [_TAGS.get(result.outcome) for result in tests.values()]
    totals = {"tests": len(tags), "failures": tags.count("failure"), "errors": 0}
    about = totals | {"skipped": tags.count("skipped"), "time": report.seconds}
    root = ElementTree.Element("testsuites")
    attributes = {"name": _NAME, **{key: str(value) for key, value in about.items()}}
    suite = ElementTree.SubElement(root, "testsuite", attributes, timestamp=report.date)
    for (name, result), tag in zip(tests.items(), tags, strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname=_NAME, name=printable(name))
        if result.seconds is not None:
            case.set("time", str(result.seconds))
        if tag:
            # XML has no way to hold a control character.
            text = printable(
                "\n".join(filter(None, [result.reason, result.message, result.repeat]))
            )
            ElementTree.SubElement(case, tag, message=text.partition("\n")[0]).text = text
    return ElementTree.tostring(root, "unicode")
