"""Whole engines in real models' shapes, beside the same engine in bf16 and beside llama.cpp."""

import gc
import os
import shutil
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from brevitas_vllm.utils.memory import release_freed_memory

from . import llama_cpp, machine
from .cases import DEVICE, REQUESTS, SCHEMES
from .models import MODELS
from .peers import prepare_vllm
from .served import Served

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

_ON_CPU = DEVICE.type == "cpu"
_THREADS = {"one": 1, "all": len(os.sched_getaffinity(0))} if _ON_CPU else {"one": 1}
# The digests may add a tenth to a load.
_LOAD_TARGET = 0.91
# llama.cpp takes up to a minute for a round of a larger model.
_PEER_ROUNDS = {name: 5 if name == "smollm2" else 2 for name in MODELS}


class _Engines:
    """The engines and files of one model at a time. Each is made when it is first needed."""

    def __init__(self, folder):
        self._folder, self._model, self._started = folder, None, {}

    def switch_to(self, model):
        if model == self._model:
            return
        while self._started:
            self._started.popitem()[1].close()
        # vLLM freezes what it has allocated at an engine's start, which would keep the weights.
        gc.unfreeze()
        gc.collect()
        release_freed_memory()
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        self._model = model

    def served(self, scheme):
        """The engine of this scheme, or for None, that in bf16."""
        if scheme not in self._started:
            (folder := self._folder / str(scheme)).mkdir(exist_ok=True)
            self._started[scheme] = Served(folder, self._model, SCHEMES.get(scheme))
            # glibc would keep what the writing and the loading have freed, which exceeds the model.
            release_freed_memory()
        return self._started[scheme]

    def gguf(self, name):
        if not (file := self._folder / f"{name}.gguf").exists():
            llama_cpp.write_gguf(file, self._model, name)
        return file


@pytest.fixture(scope="module")
def all_engines(tmp_path_factory):
    prepare_vllm()
    yield (own := _Engines(tmp_path_factory.mktemp("models")))
    own.switch_to(None)


@pytest.fixture
def engines(all_engines, shape):
    all_engines.switch_to(shape)
    return all_engines


@pytest.fixture
def ready(engines, threads):
    """Gives some schemes' engines. Starting one changes the number of threads, so this sets it."""

    def start(*schemes):
        started = [engines.served(scheme) for scheme in schemes]
        torch.set_num_threads(_THREADS[threads])
        return started

    yield start
    torch.set_num_threads(1)


def _schemes(shape):
    """On a CPU, each scheme of a larger model takes minutes."""
    return list(SCHEMES) if shape == "smollm2" or not _ON_CPU else ["w8a8", "w4a16"]


def _cases(schemes, shapes=MODELS, **settings):
    rows = [(x, *rest) for x in shapes for rest in product(schemes(x), *settings.values())]
    return pytest.mark.parametrize(("shape", "scheme", *settings), rows)


@_cases(_schemes, requests=REQUESTS, threads=_THREADS)
def test_decode(timed, ready, scheme, requests):
    own, bf16 = ready(scheme, None)
    with own.decoding(requests) as call, bf16.decoding(requests) as float_call:
        timed(call, float_call, float_dtype="bf16", ours=True)


@_cases(_schemes, threads=_THREADS)
def test_prefill(timed, ready, scheme):
    own, bf16 = ready(scheme, None)
    timed(own.prefill, bf16.prefill, float_dtype="bf16", ours=True)


@_cases(_schemes, ["smollm2"])
def test_load(timed, engines, scheme):
    from brevitas_vllm.checkpoint.digests import Digests
    from brevitas_vllm.utils.patching import replaced_attributes

    load = engines.served(scheme).load
    torch.set_num_threads(1)

    def without_digests():
        with replaced_attributes(Digests, check=lambda *_: None):
            load()

    timed(load, without_digests, float_dtype="no digests", ours=True, target=_LOAD_TARGET)
    # Each round has left a whole model, and only the collector can free those.
    gc.collect()


_with_llama_cpp = pytest.mark.skipif(
    not (_ON_CPU and llama_cpp.is_installed()), reason="this needs a CPU, and llama.cpp on the PATH"
)


def _seconds(call, rounds):
    call()
    return [machine.seconds(call) for _ in range(rounds)]


@_with_llama_cpp
@_cases(lambda _: llama_cpp.FORMATS, requests=REQUESTS, threads=_THREADS)
def test_llama_cpp_decode(timed_elsewhere, engines, ready, shape, scheme, requests, threads):
    file, rounds = engines.gguf(scheme), _PEER_ROUNDS[shape]
    seconds = llama_cpp.decode_seconds(file, shape, requests, _THREADS[threads], rounds)
    with ready(None)[0].decoding(requests) as float_call:
        timed_elsewhere(seconds, _seconds(float_call, rounds), float_dtype="bf16")


@_with_llama_cpp
@_cases(lambda _: llama_cpp.FORMATS, threads=_THREADS)
def test_llama_cpp_prefill(timed_elsewhere, engines, ready, shape, scheme, threads):
    file, rounds = engines.gguf(scheme), _PEER_ROUNDS[shape]
    seconds = llama_cpp.prefill_seconds(file, shape, _THREADS[threads], rounds)
    timed_elsewhere(seconds, _seconds(ready(None)[0].prefill, rounds), float_dtype="bf16")
