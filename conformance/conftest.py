import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest
import torch

from brevitas_vllm.engine import Engines

from .cases import CASES, DTYPES, Case
from .matrix import Matrix

if TYPE_CHECKING:
    from .lab import Lab

_MATRIX = pytest.StashKey[Matrix]()
_ENGINE_ARGS = pytest.StashKey[dict[str, Any]]()
# The models are tiny. By default vLLM would claim most of a device for their cache.
_SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    group.addoption("--seed", type=int, default=0, help="of the models and the prompts")
    group.addoption(
        "--engine-arg",
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="an argument for vllm.LLM, such as block_size=32; may be repeated",
    )


def _engine_arg(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise pytest.UsageError(
            f"--engine-arg {text}: write NAME=JSON, as in block_size=32 or load_format='\"auto\"'."
        ) from None


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_ENGINE_ARGS] = dict(map(_engine_arg, config.getoption("engine_arg")))
    config.stash[_MATRIX] = Matrix()
    config.pluginmanager.register(config.stash[_MATRIX])
    # On tensors this small, more threads only wait for each other.
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def lab(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["Lab"]:
    from .lab import Lab

    config = request.config
    with Engines(timeout=600) as engines:
        config.stash[_MATRIX].platform = str(engines.platform)
        engine_args = _SMALL_CACHE | config.stash[_ENGINE_ARGS]
        yield Lab(engines, tmp_path_factory.mktemp("models"), config.getoption("seed"), engine_args)


@pytest.fixture(scope="session", params=CASES, ids=str)
def case(request: pytest.FixtureRequest, lab: "Lab") -> Case:
    case: Case = request.param
    platform = lab.engines.platform
    if DTYPES[case.dtype] not in platform.dtypes:
        pytest.skip(f"{platform.name} has no {case.dtype}")
    if platform.devices is not None and case.tp > platform.devices:
        pytest.skip(f"TP {case.tp} needs {case.tp} devices, and there are {platform.devices}")
    return case
