import gc
import json
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest
import torch

from brevitas_vllm.architectures import architecture
from brevitas_vllm.engine import LOCAL_ONLY, Engines
from brevitas_vllm_fixtures.architectures import ARCHITECTURES, EXPERTS

from .cases import DEFAULT, FULL, HANDLERS, Case
from .fuzzing import BUDGET
from .matrix import Matrix

if TYPE_CHECKING:
    from .lab import Lab

_MATRIX = pytest.StashKey[Matrix]()
_ENGINE_ARGS = pytest.StashKey[dict[str, Any]]()
_SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}
_DEVICES = {
    "cpu": ("cpu",),
    **dict.fromkeys(("triton", "grouped"), ("cpu", "cuda")),
    **dict.fromkeys(("vllm_mixed", "vllm_scaled"), ("cuda",)),
}
_ONLY_FOR: dict[str, Callable[[Case], bool]] = {
    "test_routing": lambda case: ARCHITECTURES[case.architecture].kind == EXPERTS,
    "test_kernels": lambda case: bool(case.kernels),
    # Sixteen bits would hide it.
    "test_declared_difference": lambda case: (
        bool(architecture(case.architecture).in_vllm)
        and (case.table, case.dtype, case.tp) == ("types", "fp32", 2)
    ),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    group.addoption("--seed", type=int, default=0, help="of models, prompts and examples")
    group.addoption("--full", action="store_true", help="run the whole cross product of cases")
    group.addoption(
        "--examples", type=int, default=0, metavar="N", help="for each property; 0 is a quick run"
    )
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
    BUDGET.seed = config.getoption("seed")
    BUDGET.examples = config.getoption("examples") or BUDGET.examples
    config.stash[_MATRIX] = Matrix()
    config.pluginmanager.register(config.stash[_MATRIX])
    # Brevitas' layers are many small objects, and each full collection also walks all of vLLM.
    gc.set_threshold(100_000, 20, 20)
    # On tensors this small, more threads only wait for each other.
    torch.set_num_threads(1)
    for name, value in {"OMP_NUM_THREADS": "1", **LOCAL_ONLY}.items():
        os.environ.setdefault(name, value)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" not in metafunc.fixturenames:
        return
    from brevitas_vllm_fixtures.subjects import row_names

    cases = FULL if metafunc.config.getoption("full") else DEFAULT
    plain = [case for case in cases if case.table == "schemes"]
    if "handler" in metafunc.fixturenames:
        pairs = [(case, handler) for case in plain for handler in HANDLERS]
        metafunc.parametrize("case, handler", pairs, ids=[f"{c.engine}-{h}" for c, h in pairs])
    elif "row" in metafunc.fixturenames:
        pairs = [(case, row) for case in cases for row in row_names(*case.model)]
        metafunc.parametrize("case, row", pairs, ids=[f"{c.engine}-{row}" for c, row in pairs])
    elif metafunc.function.__name__ == "test_control":
        # One for each engine, whichever table that runs.
        plain = {c.engine: c for c in reversed(cases) if not (c.kernels or c.compiled)}
        metafunc.parametrize("case", plain.values(), ids=str)
    else:
        applies = _ONLY_FOR.get(metafunc.function.__name__, bool)
        metafunc.parametrize("case", list(filter(applies, cases)), ids=str)


def _case_of(item: pytest.Item) -> Case | None:
    return getattr(getattr(item, "callspec", None), "params", {}).get("case")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keep the tests of one model together, and in one process."""
    items.sort(key=lambda item: (not _case_of(item), str(_case_of(item))))
    for item in items:
        if case := _case_of(item):
            item.add_marker(pytest.mark.xdist_group("-".join(case.model)))


@pytest.fixture(scope="session")
def lab(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["Lab"]:
    from .lab import Lab

    config = request.config
    with Engines(timeout=600) as engines:
        config.stash[_MATRIX].platform = str(engines.platform)
        engine_args = _SMALL_CACHE | config.stash[_ENGINE_ARGS]
        lab = Lab(engines, tmp_path_factory.mktemp("models"), config.getoption("seed"), engine_args)
        with lab.interpreting:
            yield lab


@pytest.fixture(autouse=True)
def _only_what_the_platform_has(request: pytest.FixtureRequest) -> None:
    if case := _case_of(request.node):
        from brevitas_vllm_fixtures.models import DTYPES

        platform, ranks = request.getfixturevalue("lab").engines.platform, case.tp * case.pp
        if DTYPES[case.dtype] not in platform.dtypes:
            pytest.skip(f"{platform.name} has no {case.dtype}")
        if case.kernels and platform.device not in _DEVICES.get(case.kernels, platform.device):
            pytest.skip(f"{platform.name} cannot run the kernels {case.kernels}")
        if platform.devices is not None and ranks > platform.devices:
            pytest.skip(f"this case needs {ranks} devices, and there are {platform.devices}")
