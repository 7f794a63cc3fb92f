"""Each session installs all that it needs, at the versions in constraints.txt."""

import argparse
import random

import nox

nox.needs_version = ">=2025.2.9"
# pip is slow on vLLM's 9 GB of dependencies; uv also shares them between environments.
nox.options.default_venv_backend = "uv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["tests", "lint", "conformance"]

GROUPS = nox.project.load_toml("pyproject.toml")["dependency-groups"]
# The tests of one model stay in one process, which builds it once.
PARALLEL = "--numprocesses=2", "--dist=loadgroup"
TRITON_TESTS = "tests/gpu", "--confcutdir=tests/gpu"


def install(session: nox.Session, extras: str, *packages: str) -> None:
    # Without bytecode, and with writing it turned off, each import of vLLM takes most of a minute.
    session.install("--compile-bytecode", "-c", "constraints.txt", "-e", f".[{extras}]", *packages)


@nox.session
def conformance(session: nox.Session) -> None:
    """Prove on a real engine that vLLM computes what Brevitas does. Takes pytest's arguments."""
    install(session, "conformance,serve")
    session.run("pytest", "conformance", *PARALLEL, *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Run the Hypothesis properties on 100,000 examples, from a new seed."""
    install(session, "conformance,serve")
    tests = "conformance/test_loaders.py", "conformance/test_properties.py"
    budget = "--examples=30000", f"--seed={random.randrange(1 << 32)}"
    session.run(
        "pytest", *tests, *PARALLEL, *budget, "--hypothesis-show-statistics", *session.posargs
    )


@nox.session
def tests(session: nox.Session) -> None:
    """Run the unit tests, and the tests of the suite itself. Takes pytest's arguments."""
    install(session, "conformance,serve", *GROUPS["tests"])
    session.run("pytest", "--numprocesses=2", "--dist=loadfile", *session.posargs)
    if not session.posargs:
        session.run("pytest", "--numprocesses=2", *TRITON_TESTS)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the layering of imports."""
    install(session, "conformance,serve", *GROUPS["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Time the kernels and the engine. Takes --save, --compare and pytest's arguments."""
    install(session, "conformance,serve")
    session.run("pytest", "benchmarks", *session.posargs)
    if "--save" in session.posargs:
        options = argparse.ArgumentParser(allow_abbrev=False)
        options.add_argument("--history", default="benchmarks/history")
        folder = options.parse_known_args(session.posargs)[0].history
        session.run("python", "-m", "benchmarks.plot", folder)
