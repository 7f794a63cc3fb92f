"""A vendor's file of known failures."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from brevitas_vllm.errors import RefusedError
from brevitas_vllm.reports.schema import CheckResult

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    tests: _Text  # a name, in which only * is special: names have brackets
    reason: _Text
    error: str = ""  # what the failure must say, so that another one is still seen
    run: bool = True

    def matches(self, name: str) -> bool:
        return bool(re.fullmatch(".*".join(map(re.escape, self.tests.split("*"))), name))


class Expectations(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    expect: list[Entry] = []

    def reason_to_skip(self, name: str) -> str | None:
        return next((e.reason for e in self.expect if not e.run and e.matches(name)), None)

    def reason_to_fail(self, name: str, message: str) -> str | None:
        return next((e.reason for e in self.expect if e.matches(name) and e.error in message), None)

    def stale(self, results: Mapping[str, CheckResult]) -> Iterator[str]:
        for entry in self.expect:
            matched = [name for name in results if entry.matches(name)]
            passed = [name for name in matched if results[name].outcome == "passed"]
            if not matched:
                yield f"The expectation {entry.tests} matches no test of this run."
            elif passed:
                yield (
                    f"The expectation {entry.tests} matches tests that now pass: "
                    f"{len(passed)} of {len(matched)}, such as {passed[0]}."
                )


def load(file: Path) -> Expectations:
    try:
        return Expectations.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        where = ", ".join(f"entry {at + 1}" if isinstance(at, int) else at for at in first["loc"])
        cause = f"{where}: {first['msg']}"
    except (OSError, ValueError) as error:
        cause = str(error)
    raise RefusedError(
        f"Cannot read the expectations in {file}: {cause}. The file is TOML in UTF-8, and each "
        "[[expect]] has `tests` and `reason`, and may have `error` and `run`."
    )
