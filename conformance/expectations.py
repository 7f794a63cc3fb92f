"""A vendor's file of known failures."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from brevitas_vllm.errors import RefusedError
from brevitas_vllm.reports.schema import CheckResult
from brevitas_vllm.utils.validation import first_problem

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

    def unmatched(self, names: Collection[str]) -> Iterator[str]:
        """`names` are all that the run had, before -k or --shard chose among them."""
        for entry in (entry for entry in self.expect if not any(map(entry.matches, names))):
            closest = get_close_matches(entry.tests, names, 1)
            yield (
                f"The expectation {entry.tests} matches no test. Its tests may need --full, or "
                "this release may have renamed them."
                + "".join(f" The closest name is {name}." for name in closest)
            )

    def passing(self, results: Mapping[str, CheckResult]) -> Iterator[str]:
        for entry in self.expect:
            matched = [name for name in results if entry.matches(name)]
            if passed := [name for name in matched if results[name].outcome == "passed"]:
                yield (
                    f"The expectation {entry.tests} matches tests that now pass: "
                    f"{len(passed)} of {len(matched)}, such as {passed[0]}."
                )


def load(file: Path) -> Expectations:
    try:
        return Expectations.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        cause = first_problem(error)
    except (OSError, ValueError) as error:
        cause = str(error)
    raise RefusedError(
        f"Cannot read the expectations in {file}: {cause}. The file is TOML in UTF-8, and each "
        "[[expect]] has `tests` and `reason`, and may have `error` and `run`."
    )
