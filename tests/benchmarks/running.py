"""Runs pytest in a process of its own, which may lack some packages."""

import os
import subprocess
import sys

from tests.support import ROOT

# What the GPU machine of `python -m benchmarks.gpu` may lack.
ENGINES = "vllm", "transformers"


def pytest_without(absent, *arguments, **environment):
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent!r})); "
    command = [sys.executable, "-c", f"{code}sys.exit(pytest.main())", *map(str, arguments)]
    # With this variable, pytest-benchmark would take the process for a worker, and time nothing.
    env = os.environ | {"PYTEST_XDIST_WORKER": ""} | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
