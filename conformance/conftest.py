import os
from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import pytest
import torch

from brevitas_vllm.engines import LOCAL_ONLY
from brevitas_vllm.errors import RefusedError
from brevitas_vllm.lockstep.workloads import SEEDED_WORKLOADS
from brevitas_vllm.reports import pages
from brevitas_vllm.utils.devices import usable_device
from brevitas_vllm.utils.garbage import collect_less_often
from brevitas_vllm.utils.secrets import remember
from brevitas_vllm.vllm_compat.versions import require_vllm
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import DTYPES

from . import expectations
from .cases import CONTROL, HANDLERS, METHODS, OWN, Case, case_of
from .controls import Controls
from .fuzzing import BUDGET
from .method_support import skip_without_methods
from .results import Results
from .selection import select

if TYPE_CHECKING:
    from .engine_cache import EngineCache

_RESULTS = pytest.StashKey[Results]()
_CASES = pytest.StashKey[list[Case]]()
_DEVICES = {
    "cpu": ("cpu",),
    **dict.fromkeys(("triton", "grouped", "triton_attention"), ("cpu", "cuda")),
    **dict.fromkeys(("vllm_mixed", "vllm_scaled"), ("cuda",)),
}
_TABLE_OF = {
    "test_control": CONTROL,
    "test_declared_difference": CONTROL,
    "test_checkpoint": OWN,
    "test_method": METHODS,
}
_ONLY_FOR: dict[str, Callable[[Case], bool]] = {
    "test_handler": lambda case: case.table == "schemes",
    "test_attention": lambda case: case.table == "schemes",
    "test_routing": lambda case: MODEL_TYPES[case.architecture].has_experts,
    "test_kv_cache": lambda case: case.table == "attention",
    "test_kernels": lambda case: bool(case.kernels),
    "test_adapters": lambda case: bool(case.lora),
    # The departure in its GELU is too small to show in 16 bits.
    "test_declared_difference": lambda x: (x.architecture, x.dtype, x.tp) == ("bloom", "fp32", 2),
}


def _read_options(config: pytest.Config) -> None:
    option = config.option
    remember([dict(option.engine_arg), option.node])
    if option.report and not (option.collectonly or hasattr(config, "workerinput")):
        pages.FILES.prepare(option.report)
    require_vllm()
    config.stash[_CASES] = select(option)
    expected = expectations.load(option.expect) if option.expect else expectations.Expectations()
    config.stash[_RESULTS] = Results(config, expected)
    config.pluginmanager.register(Controls(option, expected))
    usable_device(option.device or "cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    try:
        _read_options(config)
    except (RefusedError, OSError) as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(config.stash[_RESULTS])
    BUDGET.seed = config.option.seed
    BUDGET.examples = config.option.examples or BUDGET.examples
    # xdist would otherwise begin with the largest group, and not with the contracts.
    config.option.loadscopereorder = False
    collect_less_often()
    # On tensors this small, more threads only wait for each other.
    torch.set_num_threads(1)
    for name, value in {"OMP_NUM_THREADS": "1", **LOCAL_ONLY}.items():
        os.environ.setdefault(name, value)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" not in metafunc.fixturenames:
        return
    from brevitas_vllm_fixtures.case_models import TABLES, row_names

    test = metafunc.function.__name__
    tables = [_TABLE_OF[test]] if test in _TABLE_OF else [*TABLES, "recipes", "attention"]
    cases = [case for case in metafunc.config.stash[_CASES] if case.table in tables]
    cases = list(filter(_ONLY_FOR.get(test, bool), cases))
    if test not in _TABLE_OF:
        cases = [case for case in cases if case.workloads == (test == "test_workload")]
    if test == "test_workload":
        metafunc.parametrize("case, workload", list(product(cases, SEEDED_WORKLOADS)), ids=str)
    elif "handler" in metafunc.fixturenames:
        metafunc.parametrize("case, handler", [(c, h) for c in cases for h in HANDLERS], ids=str)
    elif "row" in metafunc.fixturenames:
        pairs = [(c, row) for c in cases for row in row_names(c.table, c.architecture, c.dtype)]
        metafunc.parametrize("case, row", pairs, ids=str)
    else:
        metafunc.parametrize("case", cases, ids=str)


def _process_group(case: Case) -> str:
    """These share a process, so that each model is built once and a control sees its cases fail."""
    return f"{case.architecture}-{case.dtype}-{case.seed}"


def _order(item: pytest.Item) -> tuple[bool, bool, str]:
    """Contracts, then engine cases model by model, then the short tests that fill any gaps."""
    case = case_of(item)
    return (
        not item.name.startswith("test_contract"),
        not case,
        str(case and (_process_group(case), case.table == CONTROL, case.table, str(case))),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # pytest would report a test with no case as skipped.
    items[:] = [i for i in items if case_of(i) or "case" not in getattr(i, "fixturenames", ())]
    items.sort(key=_order)
    for item in items:
        if case := case_of(item):
            item.add_marker(pytest.mark.xdist_group(_process_group(case)))
        elif item.name.startswith("test_contract"):
            item.add_marker(pytest.mark.xdist_group("contracts"))


def _wrong_platform(option: Any, platform: Any) -> str | None:
    if platform.chosen_for_lack_of_another and (option.device or "cpu") != "cpu":
        return (
            f"vLLM finds no platform for {option.device}. Is its plugin installed, and does "
            "VLLM_PLUGINS allow it?"
        )
    if option.platform not in (None, platform.name):
        return f"--platform is {option.platform}, but this is {platform}."
    return None


@pytest.fixture(scope="session")
def engine_cache(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["EngineCache"]:
    from .engine_cache import EngineCache

    option, results = request.config.option, request.config.stash[_RESULTS]
    with EngineCache(option, tmp_path_factory.mktemp("models"), results) as engine_cache:
        for item in request.session.items:
            if item.originalname == "test_workload":
                chosen = engine_cache.chosen_workloads.setdefault(case_of(item), [])
                chosen.append(item.callspec.params["workload"])
        platform = engine_cache.engines.platform
        results.platform = str(platform)
        if problem := _wrong_platform(option, platform):
            # Every other case would fail in the same way, so the run stops after this test.
            request.session.shouldfail = problem
            raise RefusedError(problem)
        yield engine_cache


@pytest.fixture(autouse=True)
def _only_what_the_platform_has(request: pytest.FixtureRequest) -> None:
    # A user who names a checkpoint wants an answer, so that case fails instead of being skipped.
    if (case := case_of(request.node)) and case.table != OWN:
        engines = request.getfixturevalue("engine_cache").engines
        platform = engines.platform
        if DTYPES[case.dtype] not in platform.dtypes:
            pytest.skip(f"{platform.name} has no {case.dtype}; --dtype moves a case to another")
        if case.table == METHODS:
            skip_without_methods(platform)
        if case.kernels and platform.device not in _DEVICES.get(case.kernels, platform.device):
            pytest.skip(f"{platform.name} cannot run the kernels {case.kernels}")
        if lack := platform.lacking_kernels.get(case.kernels or ""):
            pytest.skip(lack)
        if case.lora and case.dtype == "fp32" and platform.device == "cuda":
            pytest.skip("vLLM has no LoRA in float32 on a GPU; --dtype moves a case to another")
        if case.lora and request.config.option.node:
            pytest.skip("an adapter's folder is not sent to other nodes")
        if lack := engines.lack_of_devices(case.tp * case.pp):
            pytest.skip(f"{lack}; --tp moves a case to another size")
