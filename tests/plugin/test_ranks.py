"""The ranks of an engine make one choice, and have one key for the compile cache."""

import re
import shutil

import pytest
import torch

from brevitas_vllm import export
from brevitas_vllm.engines.job import Job
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.scripts import CACHE, answer, exported_model, failures_after, with_attention

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def _choices(worker):
    from tests.support.disagreeing_ranks import compile_key

    modules = dict(worker.get_model().named_modules())
    kernels = {
        ".".join(x for x in path.split(".") if not x.isdigit()): module.kernel.name
        for path, module in modules.items()
        if type(module).__name__ == "KernelGroup"
    }
    caches = [module.kv_cache_dtype for module in modules.values() if hasattr(module, "impl")]
    return {"key": compile_key(worker), "kernels": kernels, "caches": caches}


def _choices_of_ranks(llm):
    answer(llm)
    return llm.collective_rpc(_choices)


def _before_and_after_a_reload(llm):
    before = llm.collective_rpc(_choices)
    llm.collective_rpc("reload_weights")
    return before + _choices_of_ranks(llm)


def start(engines, folder, extension, odd_one, root, tp=2, script=_choices_of_ranks, **arguments):
    arguments |= CACHE | {"worker_extension_cls": f"tests.support.disagreeing_ranks.{extension}"}
    environment = {"TESTS_DISAGREEING_RANK": str(odd_one), "VLLM_CACHE_ROOT": str(root)}
    job = Job(str(folder), "auto", tp, {}, arguments, environment, script=script)
    return engines.run(job).script_result


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    rows = [SCHEMES["w8a8"]] * 2
    return exported_model(tmp_path_factory.mktemp("out"), "mixtral", rows)


@pytest.fixture
def root(tmp_path):
    """A cache of vLLM's that has no times, but what vLLM knows of the model's class."""
    from vllm import envs

    (tmp_path / "modelinfos").symlink_to(f"{envs.VLLM_CACHE_ROOT}/modelinfos")
    return tmp_path


LAYOUTS = {
    "tp": {},
    "experts": {"enable_expert_parallel": True},
    "stages": {"tp": 1, "pipeline_parallel_size": 2},
}


@pytest.mark.full(but=["tp"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_whose_times_disagree_choose_alike(engines, mixtral, root, layout):
    options = {"script": _before_and_after_a_reload, **LAYOUTS[layout]}
    first, second, *reloaded = start(engines, mixtral.folder, "InTimes", 0, root, **options)
    assert set(first["kernels"].values()) <= {"left", "right"}
    assert len(first["kernels"]) == 3
    assert first["kernels"] == second["kernels"]
    # vLLM itself gives each stage a key of its own, and stages compile without each other.
    assert first["key"] == second["key"] or layout == "stages"
    assert reloaded == [first, second]
    # On a second start, each rank would measure the opposite.
    again = start(engines, mixtral.folder, "InTimes", 1, root, **LAYOUTS[layout])
    assert again == [first, second]


def test_neither_the_key_nor_the_graph_depends_on_the_winner(engines, root, tmp_path):
    folder = exported_model(tmp_path / "out", "mistral", [SCHEMES["w8a8"]]).folder
    compiled = {"mode": 2, "backend": "tests.support.disagreeing_ranks.print_graph"}

    def started(odd_one):
        shutil.rmtree(root / "brevitas", ignore_errors=True)
        options = {"enforce_eager": False, "compilation_config": compiled}
        (found,) = start(engines, folder, "InTimes", odd_one, root, tp=1, **options)
        (graph,) = re.findall(r"graph: (\w+)", engines.log)
        return set(found["kernels"].values()), found["key"], graph

    (left, *before), (right, *after) = started(0), started(1)
    assert (left, right, before) == ({"left"}, {"right"}, after)


def test_a_cache_that_fails_its_probe_on_one_rank_is_used_on_none(engines, root, tmp_path):
    export(
        with_attention("mistral", "kv-fp8", torch.bfloat16, blocks=1), folder := tmp_path / "out"
    )
    wide, other = start(engines, folder, "InTheCacheProbe", 1, root)
    assert (wide["caches"], other) == (["auto"], wide)
    narrow, other = start(engines, folder, "InTheCacheProbe", 2, root)
    assert (narrow["caches"], other) == (["fp8_e4m3"], narrow)
    assert narrow["key"] != wide["key"]


def test_experts_that_one_rank_cannot_group_are_grouped_on_none(engines, mixtral):
    arguments = {"worker_extension_cls": "tests.support.disagreeing_ranks.InGroupingExperts"}
    assert failures_after(engines, mixtral, tp=2, engine_args=arguments) == []


def _threads(llm):
    answer(llm)
    return llm.collective_rpc(_threads_of_worker)


def _threads_of_worker(_):
    return torch.get_num_threads()


@pytest.mark.full
def test_a_worker_of_the_reference_platform_keeps_its_threads(mixtral):
    # This is how vLLM passes on its own choice, on a machine with two cores for each rank.
    as_chosen = {"OMP_NUM_THREADS": "2", "VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"}
    with Engines(environment=as_chosen) as engines:
        job = Job(str(mixtral.folder), "auto", 1, {}, CACHE, script=_threads)
        assert engines.run(job).script_result == [2]
