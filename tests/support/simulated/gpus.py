"""`python -m tests.support.simulated.gpus GPU`: builds the suite's cases for an absent GPU.

vLLM's real CUDA or ROCm platform class is told which device it has. Each case then gets its engine
config and the model of its first rank, and so its back ends. A Brevitas checkpoint is also loaded
onto a simulated device, where its layers get their kernels. No model runs. Then each preset gets
its kernels. The last line of the output is JSON.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from brevitas_vllm.engines import LOCAL_ONLY
from brevitas_vllm.utils.garbage import collect_less_often


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    gigabytes: int
    architecture: str = ""  # AMD's name for it


GPUS = {
    "A100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 80),
    "H100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 80),
    "B200": Gpu("NVIDIA B200", (10, 0), 180),
    "MI300X": Gpu("AMD Instinct MI300X", (9, 4), 192, "gfx942"),
}
# vLLM's compiled libraries link against these functions of the driver.
DRIVER = "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"
DRIVER += "cuDriverGetVersion", "cuGetErrorString"
NO_DEVICE = 100
MARGIN = 1 << 20


def load_a_driver_without_devices(folder):
    source = "".join(f"int {name}() {{ return {NO_DEVICE}; }}" for name in DRIVER)
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"
    subprocess.run(["cc", *options, "-xc", "-"], input=source, text=True, check=True)
    ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)


def simulate(gpu, folder):
    """Call this before anything asks vLLM for its platform."""
    # An empty list of devices makes vLLM keep Triton, as it does in a Ray actor.
    os.environ.update(LOCAL_ONLY, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    load_a_driver_without_devices(folder)
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.gigabytes << 30,
        gcnArchName=gpu.architecture,
        multi_processor_count=108,
        shared_memory_per_block_optin=163 << 10,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.Stream = type("Stream", (), {})
    torch.cuda.Event = type("Event", (), {})
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0

    import vllm.platforms

    name = "rocm.RocmPlatform" if gpu.architecture else "cuda.NonNvmlCudaPlatform"
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{name}"
    vllm.platforms._current_platform = None
    type(vllm.platforms.current_platform).device_count = classmethod(lambda _: 16)

    from vllm.utils import flashinfer

    # vLLM would ask NVIDIA's server whether it can download FlashInfer's binaries.
    flashinfer.has_nvidia_artifactory = _never


def describe_to_humming(gpu):
    """It would ask the driver."""
    from humming.device import current_device

    major, minor = gpu.capability
    current_device._value = SimpleNamespace(sm_version=10 * major + minor, is_ppu=False)


def is_gpu(device):
    return isinstance(device, int) or "cuda" in str(device)


class AllocatingOnTheCpu(TorchFunctionMode):
    """Some back ends allocate a workspace on "cuda" as they are imported."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {k: v for k, v in (kwargs or {}).items() if k != "device" or not is_gpu(v)}
        return function(*args, **kwargs)


@contextmanager
def as_first_rank(config):
    """The groups of a real engine, as far as building a model needs them."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    from brevitas_vllm.utils.patching import replaced_attributes

    def group(size):
        ends = {"is_first_rank": True, "is_last_rank": size == 1, "device_communicator": None}
        ends["device_group"] = SimpleNamespace(size=lambda: size, rank=lambda: 0)
        ends["all_gather"] = lambda own, dim: torch.cat([own] * size, dim)
        return SimpleNamespace(world_size=size, rank_in_group=0, rank=0, cpu_group=None, **ends)

    def as_all_ranks_are_alike(gathered, own, group):
        gathered[:] = [own] * len(gathered)

    parallel = config.parallel_config
    tp = group(parallel.tensor_parallel_size)
    groups = {"_TP": tp, "_EP": tp, "_PP": group(parallel.pipeline_parallel_size)}
    groups |= dict.fromkeys(("_DP", "_DCP", "_PCP"), group(1))
    with (
        replaced_attributes(parallel_state, **groups),
        replaced_attributes(torch.distributed, all_gather_object=as_all_ranks_are_alike),
        set_current_vllm_config(config),
    ):
        yield


@contextmanager
def watching_the_cache_probe(probed):
    """Gives the probe's cache a margin on both sides, and counts the bytes written there."""
    from vllm.platforms import current_platform

    from brevitas_vllm.kernels.gpu import storage_sizes
    from brevitas_vllm.plugin.attention import fp8_cache
    from brevitas_vllm.utils.patching import replaced_attributes

    empty_cache, cache_fault, margins, sizes = fp8_cache._empty_cache, fp8_cache.cache_fault, [], []

    def with_margins(*arguments):
        plain = empty_cache(*arguments)
        sizes.append(plain.untyped_storage().nbytes())
        memory = torch.full((plain.numel() + 2 * MARGIN,), 255, dtype=torch.uint8)
        margins.extend((memory[:MARGIN], memory[-MARGIN:]))
        return memory.as_strided(plain.shape, plain.stride(), MARGIN).copy_(plain)

    def watched(layer, *arguments):
        found = {"back end": layer.attn_backend.get_name(), "heads": layer.num_kv_heads}
        margins.clear()
        sizes.clear()
        try:
            with replaced_attributes(fp8_cache, _empty_cache=with_margins):
                found["fault"] = cache_fault(layer, *arguments)
        finally:
            found["above 2 GB"] = [size >= 1 << 31 for size in sizes]
            probed.append(found | {"outside": sum(int((x != 255).sum()) for x in margins)})
        return found["fault"]

    with ExitStack() as undo:
        from brevitas_vllm.plugin.attention import cache_choice

        undo.enter_context(replaced_attributes(cache_choice, cache_fault=watched))
        if current_platform.is_rocm():
            # ROCM_ATTN then uses vLLM's Triton kernels for its layout, in place of those in HIP.
            from vllm.platforms import rocm
            from vllm.v1.attention.backends import rocm_attn

            undo.enter_context(replaced_attributes(storage_sizes, matter=lambda: True))
            undo.enter_context(replaced_attributes(rocm_attn, has_native_kv_cache_layout=_never))
            undo.enter_context(replaced_attributes(rocm, use_rocm_custom_paged_attention=_never))
        yield


def without_the_cache_probe():
    """It runs in Triton's interpreter, which has no bfloat16. The cache is taken to be exact."""
    from brevitas_vllm.plugin.attention import cache_choice
    from brevitas_vllm.utils.patching import replaced_attributes

    return replaced_attributes(cache_choice, cache_fault=lambda *_: None)


def _never(*_, **__):
    return False


def _config(case, folder):
    from vllm import EngineArgs

    from brevitas_vllm.checkpoint.dtypes import dtype_name
    from brevitas_vllm.engines.arguments import engine_arguments
    from brevitas_vllm.engines.job import Job
    from brevitas_vllm_fixtures.models import DTYPES

    arguments = case.engine_args("cuda") | ({"enable_lora": True} if case.lora else {})
    job = Job(str(folder), dtype_name(DTYPES[case.dtype]), case.tp, {}, arguments)
    config = EngineArgs(**engine_arguments(job)).create_engine_config()
    config.device_config.device = torch.device("cpu")
    return config


def _experts_back_end(method):
    if type(method).__module__.startswith("brevitas_vllm"):
        return "ours"
    names = (x.name for key, x in vars(method).items() if key.endswith("backend") and x)
    return next(names, type(method).__name__)


def back_ends(case, folder, loads):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from tests.support.simulated.loading import loaded_model

    config = _config(case, folder)
    with as_first_rank(config), set_default_torch_dtype(config.model_config.dtype):
        if loads:
            model, kernels = loaded_model(config)
        else:
            with AllocatingOnTheCpu():
                model, kernels = initialize_model(config), []
    modules = list(model.modules())
    methods = [module.quant_method for module in modules if isinstance(module, RoutedExperts)]
    return {
        "kernels": kernels,
        "attention": sorted({m.attn_backend.get_name() for m in modules if hasattr(m, "impl")}),
        "experts": sorted(set(map(_experts_back_end, methods))),
        "caches": sorted({m.kv_cache_dtype for m in modules if hasattr(m, "impl")}),
        "graphs": config.compilation_config.cudagraph_mode.name,
    }


def outcome(case, folder, loads=False):
    """A case that vLLM has no back end for is skipped, as in the suite."""
    from brevitas_vllm.engines.failures import failure_of
    from brevitas_vllm.errors import NoBackendError
    from brevitas_vllm.kernels.choice import VARIABLE
    from brevitas_vllm.utils.patching import temporary_environment
    from brevitas_vllm_conformance.cases import KERNELS, METHODS
    from brevitas_vllm_fixtures.model_types import MODEL_TYPES

    environment = {} if case.table == METHODS else MODEL_TYPES[case.architecture].environment
    forced = {VARIABLE: ",".join(KERNELS.get(case.kernels, ()))}
    try:
        with temporary_environment({**environment, **forced}):
            return back_ends(case, folder, loads)
    except Exception as error:
        if isinstance(lack := failure_of(error).error(""), NoBackendError):
            return {"skipped": str(lack)}
        traceback.print_exc()
        return {"failed": f"{type(error).__name__}: {error}"}


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("--full", action="store_true", help="also the cases of the full tier")
    parser.add_argument("--cases", nargs="*", default=["*"], help="patterns for their names")
    parser.add_argument("--models", type=Path, help="keeps the cases' models for the next run")
    parser.add_argument(
        "--caches",
        nargs="*",
        default=[],
        help="float16 models whose FP8 cache is probed, in Triton's interpreter",
    )
    return parser.parse_args()


def main(options):
    from brevitas_vllm.engines.engine_server import find_platform
    from brevitas_vllm_conformance.cases import CONTROL, METHODS, Case

    with tempfile.TemporaryDirectory() as scratch:
        simulate(GPUS[options.gpu], Path(scratch))
        describe_to_humming(GPUS[options.gpu])
        from vllm.model_executor.models import registry

        from tests.support.simulated.cases import gpu_cases, matches, model_folder
        from tests.support.simulated.vllm_kernels import passing_kernels

        registry._run_in_subprocess = lambda fn: fn()
        found, platform = {}, find_platform()
        for name, (case, shape) in gpu_cases(full=options.full).items():
            if matches(name, options.cases):
                folder = model_folder(options.models or Path(scratch), case, shape)
                with without_the_cache_probe():
                    found[name] = outcome(case, folder, case.table not in (CONTROL, METHODS))
                print(f"{name}: {found[name]}", file=sys.stderr)
        for folder in options.caches:
            with watching_the_cache_probe(probed := []):
                case = Case("", "qwen2", "fp16", 2, compiled=True)
                found[Path(folder).name] = outcome(case, folder) | {"probed": probed}
    kernels, faults = passing_kernels()
    summary = {"platform": platform.name, "lacking_kernels": platform.lacking_kernels}
    print(json.dumps(summary | {"cases": found, "kernels": kernels, "faults": faults}))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    collect_less_often()
    main(_options())
