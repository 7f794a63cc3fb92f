"""Each session installs all that it needs, at the versions in constraints.txt."""

import argparse
import hashlib
import os
import random
import re
import shutil
from pathlib import Path
from platform import freedesktop_os_release

import nox
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

nox.needs_version = ">=2025.2.9"
# pip is slow on vLLM's 9 GB of dependencies; uv also shares them between environments.
nox.options.default_venv_backend = "uv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["tests", "lint", "conformance"]

PROJECT = nox.project.load_toml("pyproject.toml")
GROUPS = PROJECT["dependency-groups"]
TRITON_TESTS = "tests/kernels/gpu", "--confcutdir=tests/kernels/gpu"
# Another vLLM brings its own versions of these.
VLLM_DECIDES = "vllm", "torch", "transformers", "numba", "pydantic", "safetensors"


def install(session: nox.Session, extras: str, *packages: str) -> None:
    # Without cached bytecode, each import of vLLM takes most of a minute. Let Python cache what it
    # imports, which is far less than compiling the whole environment.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.install("-c", "constraints.txt", "-e", f".[{extras}]", *packages)


def newest_vllm(session: nox.Session) -> str:
    """vLLM is resolved alone, because other requirements could force an older release."""
    request = Path(session.create_tmp(), "vllm.in")
    request.write_text("vllm\n", encoding="utf-8")
    resolved = session.run(
        "uv", "pip", "compile", "--no-deps", "--refresh", request, silent=True, external=True
    )
    return re.findall(r"^vllm==(\S+)", resolved, re.MULTILINE)[0]


def vllm_requirement(session: nox.Session, given: str) -> str:
    if given.endswith(".git") and given.startswith("http"):
        given = f"git+{given}"
    if "://" in given:
        return f"vllm @ {given}"
    if (wheel := Path(session.invoked_from, given)).is_file():
        return f"vllm @ {wheel.as_uri()}"
    try:
        version = Version(newest_vllm(session) if given == "latest" else given)
    except InvalidVersion:
        session.error(f"--vllm {given} is no version, wheel file or URL, and not `latest`")
    served = Requirement(PROJECT["project"]["optional-dependencies"]["serve"][0])
    oldest = next(Version(part.version) for part in served.specifier if part.operator == ">=")
    if Version(version.base_version) < oldest:
        session.error(f"vLLM {version} is too old: brevitas-vllm needs {oldest} or later")
    return f"vllm=={version}"


def environment(session: nox.Session) -> tuple[Path, list[str]]:
    """The programs of the environment that `--vllm` asks for, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--vllm")
    options, others = parser.parse_known_args(session.posargs)
    if not options.vllm:
        # With the bytecode compiled beforehand, the contracts answer within a minute.
        install(session, "conformance,serve", "--compile-bytecode")
        return Path(session.bin), others
    vllm = vllm_requirement(session, options.vllm)
    folder = session.cache_dir / f"vllm-{hashlib.sha256(vllm.encode()).hexdigest()[:12]}"
    python = Path(session.bin, "python")
    session.run_install("uv", "venv", "--allow-existing", "--python", python, folder, external=True)
    pins = Path("constraints.txt").read_text(encoding="utf-8").splitlines()
    kept = [pin for pin in pins if pin.partition("==")[0] not in VLLM_DECIDES]
    (folder / "constraints.txt").write_text("\n".join(kept), encoding="utf-8")
    # What a path or a branch names may have changed since the last run.
    fresh = ["--reinstall-package=vllm"] * (" @ " in vllm)
    where = "--python", folder, "-c", folder / "constraints.txt", "--compile-bytecode"
    session.run_install(
        "uv", "pip", "install", *where, *fresh, "-e", ".[conformance]", vllm, external=True
    )
    return folder.resolve() / "bin", others


def command(session: nox.Session, programs: Path, *words: str) -> None:
    """Runs where nox was called, so that relative paths among the arguments still work."""
    with session.chdir(session.invoked_from):
        session.run(programs / "brevitas-vllm", *words, external=True)


@nox.session
def conformance(session: nox.Session) -> None:
    """Prove on a real engine that vLLM computes what Brevitas does. Takes --vllm and more."""
    programs, arguments = environment(session)
    command(session, programs, "conformance", "--numprocesses=2", *arguments)


def on_reports(session: nox.Session, name: str) -> None:
    """These commands need neither torch nor vLLM."""
    session.install("-c", "constraints.txt", "jinja2", "packaging", "pydantic", "pyyaml")
    session.install("--no-deps", "-e", ".")
    command(session, Path(session.bin), name, *session.posargs)


@nox.session
def compare(session: nox.Session) -> None:
    """List what changed between two reports of the suite."""
    on_reports(session, "compare")


@nox.session
def merge(session: nox.Session) -> None:
    """Make one report of the reports of a run's shards."""
    on_reports(session, "merge")


@nox.session
def mutants(session: nox.Session) -> None:
    """Plant faults one at a time, to see that the suite catches each. Takes their names."""
    install(session, "conformance,serve")
    session.run("python", "-m", "mutants", *session.posargs)


@nox.session
def sweep(session: nox.Session) -> None:
    """Export and verify a tiny model of every type that transformers and vLLM know. Resumes."""
    install(session, "conformance,serve")
    # It runs where nox was called, so that a relative path among the arguments still works.
    environment = {"PYTHONPATH": str(Path.cwd())}
    with session.chdir(session.invoked_from):
        session.run("python", "-m", "sweep", *session.posargs, env=environment)


@nox.session
def checkpoints(session: nox.Session) -> None:
    """Have other methods' own tools write the suite's checkpoints again. Takes their names."""
    session.install(*GROUPS["checkpoints"])
    session.install("--no-deps", "-e", ".")
    session.run("python", "-m", "brevitas_vllm_fixtures.make_checkpoints", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Run the Hypothesis properties on many more examples, from a new seed."""
    install(session, "conformance,serve")
    tests = "-k", "loaders or test_properties", "--hypothesis-show-statistics"
    budget = "--examples=30000", f"--seed={random.randrange(1 << 32)}", "--numprocesses=2"
    session.run("brevitas-vllm", "conformance", *tests, *budget, *session.posargs)


def install_browser(session: nox.Session) -> None:
    """Some tests open a report's page. Only root can install the system's own Chromium."""
    if shutil.which("chromium") or shutil.which("google-chrome"):
        return
    if shutil.which("apt-get") and os.geteuid() == 0 and freedesktop_os_release()["ID"] == "debian":
        session.run_install("apt-get", "update", "-qq", external=True)
        apt_options = "-y", "-qq", "--no-install-recommends"
        session.run_install("apt-get", "install", *apt_options, "chromium", external=True)
    else:
        session.run_install("playwright", "install", "chromium")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the unit tests, and those of the suite itself. Takes --full and pytest's arguments."""
    install(session, "conformance,serve", *GROUPS["tests"])
    install_browser(session)
    session.run("pytest", "--numprocesses=2", "--dist=loadfile", *session.posargs)
    # Any other argument may choose tests, and the Triton tests would then not be wanted.
    if all(word.partition("=")[0] in ("--full", "--numprocesses") for word in session.posargs):
        session.run("pytest", "--numprocesses=2", *TRITON_TESTS, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types, the layering of imports and the boundary to vLLM."""
    install(session, "conformance,serve", *GROUPS["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("python", "-m", "brevitas_vllm.vllm_compat.lint")


@nox.session(venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows, the users' recipe among them."""
    session.conda_install("actionlint", channel="conda-forge")
    session.run("actionlint", *Path(".github/workflows").glob("*.yml"), "examples/upgrade-gate.yml")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Time the kernels and the engine. Takes --vllm, --save, --compare and pytest's arguments."""
    programs, arguments = environment(session)
    command(session, programs, "benchmarks", *arguments)
    if "--save" in arguments:
        options = argparse.ArgumentParser(allow_abbrev=False)
        options.add_argument("--history", default=Path("benchmarks/history").resolve())
        folder = Path(session.invoked_from, options.parse_known_args(arguments)[0].history)
        session.run(programs / "python", "-m", "benchmarks.plot", folder, external=True)
