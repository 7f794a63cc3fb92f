"""What the tests of vLLM's features do with a started `vllm.LLM`, in the engine server."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.engines.job import Job
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.models.attention import attention_modules
from brevitas_vllm.models.names import block_of
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.attention import ATTENTION, apply_attention
from brevitas_vllm_fixtures.building import apply_plan
from brevitas_vllm_fixtures.models import tiny_model

PROMPT = {"prompt_token_ids": [5, 60, 7, 200, 31, 8, 150]}


@dataclass(frozen=True)
class Exported:
    model: object
    folder: object


def exported_model(folder, name, rows, seed=0, dtype=torch.bfloat16, more=None, **shape):
    """A block for each row. `more` has the rows of other layers, by name."""
    model = prepare(tiny_model(name, dtype, len(rows), seed, **shape))
    plan = {layer: rows[block_of(layer)] for layer in linear_names(model)}
    export(apply_plan(model, plan | (more or {}), seed), folder)
    return Exported(model, folder)


def _in_turn(steps, llm):
    for step in steps:
        step(llm)


class WithScript:
    def __init__(self, engines, steps):
        self._engines, self._script = engines, partial(_in_turn, steps)

    def __getattr__(self, name):
        return getattr(self._engines, name)

    def run(self, job, *more):
        return self._engines.run(replace(job, script=self._script), *more)


def lockstep_after(engines, started, *steps, expected=None, **setup):
    """Starts on one checkpoint, runs the steps, and compares the engine with a live model."""
    expected = expected or started
    reference = live_reference(QuantModel(expected.model), Checkpoint(expected.folder))
    outcome = run_lockstep(WithScript(engines, steps), reference, Setup(started.folder, **setup))
    assert outcome.findings
    return outcome


def failures_after(*arguments, **options):
    return [each for each in lockstep_after(*arguments, **options).findings if not each.ok]


def run_steps(engines, folder, *steps, tp=1, **arguments):
    """Records nothing, so the model need not be one that lockstep can follow."""
    arguments["worker_extension_cls"] = f"{__package__}.engine_features.RecordsNothing"
    job = Job(str(folder), "auto", tp, {}, arguments)
    WithScript(engines, steps).run(job)


def call(method, *args, **kwargs):
    return partial(_call, method, args, kwargs)


def _call(method, args, kwargs, llm):
    getattr(llm, method)(*args, **kwargs)


def reload(folder=None, **more):
    return call(
        "collective_rpc", "reload_weights", kwargs={"weights_path": folder and str(folder)} | more
    )


def refused(step, message):
    return partial(_refused, step, message)


def _refused(step, message, llm):
    """vLLM passes on only the text of a worker's exception."""
    found = "Nothing was refused."
    try:
        step(llm)
    except RuntimeError as error:
        found = str(error)
    assert re.search(message, found), found


def answer(llm, prompt=PROMPT, **sampling):
    from vllm import SamplingParams

    options = {"temperature": 0, "max_tokens": 6, "detokenize": False, "ignore_eos": True}
    return llm.generate(prompt, SamplingParams(**options | sampling), use_tqdm=False)[0].outputs[0]


def _addresses(worker):
    model = worker.get_model()
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.data_ptr() for name, tensor in tensors if tensor.numel()}


def in_place(step):
    return partial(_in_place, step)


def _in_place(step, llm):
    """A CUDA graph keeps the address of each tensor."""
    before = llm.collective_rpc(_addresses)
    step(llm)
    assert any(".brevitas." in name for name in before[0])
    assert llm.collective_rpc(_addresses) == before


CACHE = {"kv_cache_memory_bytes": 1 << 24}


def with_attention(architecture, row, dtype=torch.float32, **shape):
    model = prepare(tiny_model(architecture, dtype, **shape))
    return apply_attention(model, dict.fromkeys(attention_modules(model), ATTENTION[row]))


def two_models(folder, *arguments, **options):
    return [exported_model(folder / str(seed), *arguments, seed, **options) for seed in (0, 1)]
