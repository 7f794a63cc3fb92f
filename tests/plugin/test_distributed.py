"""Data parallelism and Ray. Their stores listen on every interface, whatever they are told.

So the cases are in `distributed_cases.py`, and run in a network namespace that has only loopback.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import ENVIRONMENT

ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.full
@pytest.mark.parametrize("group", ["TestExperts", "TestServer", "TestRay"])
def test_in_a_namespace(group):
    if subprocess.run(["sh", "-c", '"$@"', "sh", *ONLY_LOOPBACK, "true"], check=False).returncode:
        pytest.skip("needs `unshare` and `ip`, and the right to make a network namespace")
    cases = Path(__file__).with_name("distributed_cases.py")
    command = [*ONLY_LOOPBACK, sys.executable, "-m", "pytest", "-q", f"{cases}::{group}"]
    subprocess.run(command, env=ENVIRONMENT, check=True)
