"""`python -m tests.support.simulated.gpus GPU [--full] [DIR...]`: builds cases for an absent GPU.

vLLM's real CUDA or ROCm platform class is told which device it has. Each case then gets its engine
config and its model, on the CPU, and so its back ends. None of them runs. They do not depend
on what is quantized, so a case's control stands for it. Each DIR is a quantized model, which is
built too; the probe of an FP8 cache then runs in Triton's interpreter. Then each preset gets its
kernels. The last line of the output is JSON.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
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
OURS = SimpleNamespace(name="ours")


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

    from brevitas_vllm.plugin.attention import fp8_cache
    from brevitas_vllm.utils.patching import replaced_attributes

    zeros, cache_fault, margins = torch.zeros, fp8_cache.cache_fault, []

    def with_margins(*size, **options):
        plain = zeros(*size, **options)
        if plain.dtype != torch.uint8:
            return plain
        before, middle, after = (
            torch.full((plain.numel() + 2 * MARGIN,), 255)
            .byte()
            .split([MARGIN, plain.numel(), MARGIN])
        )
        margins.extend((before, after))
        return middle.zero_().view(plain.shape)

    def watched(layer, *arguments):
        found = {"back end": layer.attn_backend.get_name(), "heads": layer.num_kv_heads}
        margins.clear()
        try:
            with replaced_attributes(torch, zeros=with_margins):
                found["fault"] = cache_fault(layer, *arguments)
        finally:
            assert margins
            probed.append(found | {"outside": sum(int((x != 255).sum()) for x in margins)})
        return found["fault"]

    with ExitStack() as undo:
        from brevitas_vllm.plugin.attention import cache_choice

        undo.enter_context(replaced_attributes(cache_choice, cache_fault=watched))
        if current_platform.is_rocm():
            # ROCM_ATTN then uses vLLM's Triton kernels for its layout, in place of those in HIP.
            from vllm.platforms import rocm
            from vllm.v1.attention.backends import rocm_attn

            undo.enter_context(replaced_attributes(rocm_attn, has_native_kv_cache_layout=_never))
            undo.enter_context(replaced_attributes(rocm, use_rocm_custom_paged_attention=_never))
        yield


def _never(*_, **__):
    return False


def back_ends(case, folder):
    from vllm import EngineArgs
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from brevitas_vllm.checkpoint.dtypes import dtype_name
    from brevitas_vllm.engines.arguments import engine_arguments
    from brevitas_vllm.engines.job import Job
    from brevitas_vllm_fixtures.models import DTYPES

    job = Job(str(folder), dtype_name(DTYPES[case.dtype]), case.tp, {}, case.engine_args("cuda"))
    config = EngineArgs(**engine_arguments(job)).create_engine_config()
    config.device_config.device = torch.device("cpu")
    with as_first_rank(config), set_default_torch_dtype(DTYPES[case.dtype]), AllocatingOnTheCpu():
        modules = list(initialize_model(config).modules())
    methods = [module.quant_method for module in modules if isinstance(module, RoutedExperts)]
    return {
        "attention": sorted({m.attn_backend.get_name() for m in modules if hasattr(m, "impl")}),
        "experts": sorted({getattr(m, "unquantized_backend", OURS).name for m in methods}),
        "caches": sorted({m.kv_cache_dtype for m in modules if hasattr(m, "impl")}),
        "graphs": config.compilation_config.cudagraph_mode.name,
    }


def outcome(case, folder):
    from brevitas_vllm.engines.failures import failure_of
    from brevitas_vllm.errors import NoBackendError
    from brevitas_vllm.utils.patching import temporary_environment
    from brevitas_vllm_fixtures.model_types import MODEL_TYPES

    try:
        with temporary_environment(MODEL_TYPES[case.architecture].environment):
            return back_ends(case, folder)
    except Exception as error:
        if isinstance(lack := failure_of(error).error(""), NoBackendError):
            return {"skipped": str(lack)}
        raise


def main(gpu, *options):
    from brevitas_vllm.engines.engine_server import find_platform
    from brevitas_vllm_conformance.cases import METHODS, Case, cases_for
    from brevitas_vllm_conformance.engine_cache import save_float_model
    from brevitas_vllm_fixtures.models import DTYPES, tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        simulate(GPUS[gpu], Path(scratch))
        from vllm.model_executor.models import registry

        from tests.support.simulated.vllm_kernels import chosen_kernels

        registry._run_in_subprocess = lambda fn: fn()
        # Another method's checkpoint has no float model to build.
        cases = (x for x in cases_for(full="--full" in options) if x.table != METHODS)
        found, folders = {}, {}
        for case in dict.fromkeys(replace(c, table="control", kernels=None) for c in cases):
            if (folder := folders.get(case.model)) is None:
                folder = folders[case.model] = Path(scratch, str(len(folders)))
                model = tiny_model(case.architecture, DTYPES[case.dtype], **case.shape("cuda"))
                save_float_model(model, folder)
            found[str(case)] = outcome(case, folder)
        for folder in set(options) - {"--full"}:
            dtype = "fp16" if Path(folder).name.startswith("fp8-kv") else "bf16"
            case = Case("", "mixtral", dtype, 2, compiled=True)
            with watching_the_cache_probe(probed := []):
                found[Path(folder).name] = outcome(case, folder) | {"probed": probed}
    print(json.dumps([find_platform().name, found, *chosen_kernels()]))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    collect_less_often()
    main(*sys.argv[1:])
