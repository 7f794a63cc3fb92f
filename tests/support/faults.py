"""Worker extensions that each plant one fault in a live engine, then record as usual.

Only faults that no mutant has are here. See mutants/table.py for the others.
"""

import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.functional import linear
from vllm.distributed import get_tp_group

from brevitas_vllm.engines.job import RECORDED_VARIABLE
from brevitas_vllm.kernels.base import values_of
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.recorder import Recorder
from brevitas_vllm.recorder.base import wrap_method


class Planted(Recorder):
    brevitas_block = 0

    def brevitas_attach(self, recorder):
        self.brevitas_plant(self.get_model().model.layers[self.brevitas_block])
        Recorder.brevitas_attach(self, recorder)


class ScalesOfKForV(Planted):
    def brevitas_plant(self, block):
        (group,) = block.self_attn.qkv_proj.brevitas.groups
        _, k, v = group.output_slices
        # These rows are whole panels, so they are where they would be in any kernel's layout.
        scale = group.kernel.scale.view(-1)
        scale[v.outputs] = scale[k.outputs]


class ResidualScaled(Planted):
    def brevitas_plant(self, block):
        wrap_method(block.mlp, "forward", lambda forward, x: forward(x) * 1.1)


class WrongNormOnOneRank(Planted):
    def brevitas_plant(self, block):
        if self.rank == 1:
            block.post_attention_layernorm.weight.data *= 1.1


class WrongNormInBlock1(Planted):
    brevitas_block = 1

    def brevitas_plant(self, block):
        block.post_attention_layernorm.weight.data *= 1.1


class LayerBypassed(Planted):
    def brevitas_plant(self, block):
        block.mlp.down_proj.forward = lambda x: x.new_zeros(*x.shape[:-1], 192)


class ReadsAWeight(Planted):
    def brevitas_plant(self, block):
        layer = block.mlp.down_proj
        assert not hasattr(layer, "weight")
        layer.forward = lambda x: linear(x, layer.weight)


class OutputScalePerShard(Planted):
    brevitas_block = 3

    def brevitas_plant(self, block):
        _, quantizer = block.mlp.gate_up_proj.brevitas_output.quantizers[1]
        kernel = quantizer.kernel
        quantizer.kernel = type(kernel)(kernel.spec, Shard(kernel.shard.size), None)


def grouped_experts(block):
    return block.block_sparse_moe.experts.routed_experts.brevitas


class ExpertsWeightScalesSwapped(Planted):
    def brevitas_plant(self, block):
        down = grouped_experts(block).matmuls[-1]
        scales = down.kernel.scale.view(len(down.output_slices), -1)
        scales[1:3] = scales[1:3].flip(0)


class ExpertsInputScalesSwapped(Planted):
    def brevitas_plant(self, block):
        scales_of_down = grouped_experts(block).static_values[-1]
        scales_of_down[1:3] = scales_of_down[1:3].flip(0)


class RouterRowsSwapped(Planted):
    def brevitas_plant(self, block):
        weight = block.block_sparse_moe.gate.weight.data
        weight[:2] = weight[:2].flip(0)


class RoutingNotNormalized(Planted):
    def brevitas_plant(self, block):
        block.block_sparse_moe.experts.router.renormalize = False


class ExpertSkipped(Planted):
    def brevitas_plant(self, block):
        # The map's first entry is for padding, which no expert takes.
        local_ids = grouped_experts(block).local_ids
        local_ids[1 + 3] = local_ids[0]


class ExpertsSumScaled(Planted):
    def brevitas_plant(self, block):
        method = block.block_sparse_moe.experts.routed_experts.quant_method
        apply = method.apply
        method.apply = lambda *args, **kwargs: apply(*args, **kwargs) * 1.01


class KvCacheLosesAToken(Planted):
    def brevitas_plant(self, block):
        impl = block.self_attn.attn.impl
        forward = impl.forward

        def forget(layer, query, key, value, kv_cache, *args, **kwargs):
            kv_cache[:, :, 0] = 0
            return forward(layer, query, key, value, kv_cache, *args, **kwargs)

        impl.forward = forget


class FloatWeightChanged(Planted):
    """The last output of the fused `qkv_proj` belongs to `v_proj`."""

    brevitas_block = 1

    def brevitas_plant(self, block):
        block.self_attn.qkv_proj.weight.data[-1] *= 1.5


class FloatLayerFused(Planted):
    """No fault: it computes the same without calling the layer, as a fused kernel would."""

    def brevitas_plant(self, block):
        mlp = block.mlp
        gate_up, down = mlp.gate_up_proj, mlp.down_proj
        mlp.forward = lambda x: down(mlp.act_fn(linear(x, gate_up.weight, gate_up.bias), down))


class RowsInAnotherOrder(Recorder):
    """The model runner reports another order of requests than the batch really has."""

    def brevitas_take_recording(self):
        for step in self._brevitas_recorder.recording.steps:
            step.scheduled.reverse()
        return Recorder.brevitas_take_recording(self)


class StepUnseen(Recorder):
    """As when a graph is replayed that the recorder has not seen being captured."""

    def brevitas_take_recording(self):
        del self._brevitas_recorder.recording.steps[2].calls["model.layers.1.self_attn.attn"]
        return Recorder.brevitas_take_recording(self)


class SharesTheHead(Recorder):
    """No fault: like an EAGLE model, it calls the head again after each step's logits."""

    def brevitas_start_recording(self, *args):
        sample, model = self.sample_tokens, self.get_model()

        def sample_and_draft(*args):
            output = sample(*args)
            model.logits_processor(model.lm_head, model.lm_head.weight[:1])
            return output

        self.sample_tokens = sample_and_draft
        Recorder.brevitas_start_recording(self, *args)


def _with_gain(gain):
    def scaled(result):
        if isinstance(result, tuple):
            return scaled(result[0]), *result[1:]
        return (result.float() * gain).to(result.dtype)

    return scaled


def _in_one_row(gain):
    """It is neither the first nor the last row, and only a large step has it."""

    def changed(result):
        if (rows := (result[0] if isinstance(result, tuple) else result).flatten(0, -2))[
            777:
        ].numel():
            rows[777] *= gain
        return result

    return changed


def _toward_zero(norm):
    def forward(x):
        wide = x.float() * (x.float().square().mean(-1, True) + norm.variance_epsilon).rsqrt()
        return ((wide * norm.weight).view(torch.int32) & -65536).view(torch.float32).to(x.dtype)

    norm.forward = forward


def _changing_results(change):
    def plant(module, size):
        groups = getattr(getattr(module, "brevitas", None), "groups", None)
        # A quantized layer is recorded at its kernel.
        for each in [group.kernel for group in groups] if groups else [module]:
            wrap_method(each, "forward", lambda run, *args, **kw: change(size)(run(*args, **kw)))

    return plant


SMALL_FAULTS = {
    "gain": _changing_results(_with_gain),
    "row": _changing_results(_in_one_row),
    "scale": lambda layer, size: setattr(layer.impl, "scale", layer.impl.scale * size),
    "epsilon": lambda norm, size: setattr(norm, "variance_epsilon", norm.variance_epsilon * size),
    "all-reduce": lambda _, size: wrap_method(
        get_tp_group(), "all_reduce", lambda reduce, x: _in_one_row(size)(reduce(x))
    ),
    "toward zero": lambda norm, _: _toward_zero(norm),
}


class SmallFaults(Recorder):
    """`FAULTS` is JSON, with a key of `SMALL_FAULTS`, a module's path and a factor for each."""

    def brevitas_attach(self, recorder):
        for kind, path, size in json.loads(os.environ["FAULTS"]):
            SMALL_FAULTS[kind](self.get_model().get_submodule(path), size)
        Recorder.brevitas_attach(self, recorder)


class WrongUnlessRecorded(Planted):
    """It stands for a fault of fusion, which the recorder's operators would prevent."""

    def brevitas_plant(self, block):
        if os.environ[RECORDED_VARIABLE] == "logits":
            block.mlp.down_proj.weight.data *= 1.01


class CrashesLikeARefusal(Recorder):
    def brevitas_start_recording(self, *args):
        print("RefusedError: only in the log")
        raise RuntimeError("Value error, the device is gone")


class TroubledByType(ScalesOfKForV):
    """Wrong for qwen2, fatal for mistral, and sound for any other type."""

    def brevitas_attach(self, recorder):
        kind = self.model_config.hf_config.model_type
        (Planted if kind == "qwen2" else Recorder).brevitas_attach(self, recorder)

    def brevitas_start_recording(self, *args):
        if self.model_config.hf_config.model_type == "mistral" and self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        Recorder.brevitas_start_recording(self, *args)


class SaysWhereItIs(Recorder):
    def brevitas_start_recording(self, *args):
        place = f"{os.getpid()} {os.getppid()} {self.model_config.model}"
        Path(os.environ["PLACES"], str(self.rank)).write_text(place)
        if os.environ.get("HANGING_RANK") == str(self.rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(3600)
        Recorder.brevitas_start_recording(self, *args)


# What bloom's loader does to each tensor, given what it would rightly do.
LOADER_FAULTS = {
    "NothingReordered": lambda name, tensor, right: tensor,
    "OnlyWeightReordered": lambda name, tensor, right: tensor if ".weight_" in name else right,
    "ScalesNotReordered": lambda name, tensor, right: tensor if name.endswith("scale") else right,
    "WeightRescaled": lambda name, _, right: right * 2 if name.endswith("value.weight") else right,
}


def defer_sums():
    """As a model with sequence parallelism does, after it has built the layer."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    build = RowParallelLinear.__init__

    def deferring(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.reduce_results = not self.prefix.endswith("down_proj")

    RowParallelLinear.__init__ = deferring
    return Recorder


def __getattr__(fault):
    """A worker looks its extension up before it loads the model."""
    if fault == "SumDeferredLate":
        return defer_sums()
    if fault not in LOADER_FAULTS:
        raise AttributeError(fault)
    from vllm.model_executor.models.bloom import BloomModel

    repack = BloomModel._repack_qkv

    def faulty(self, weights):
        for name, tensor in weights:
            ((_, right),) = repack(self, [(name, tensor)])
            yield name, LOADER_FAULTS[fault](name, tensor, right)

    BloomModel._repack_qkv = faulty
    return Recorder


class KernelSplitsLargeBatches(Planted):
    """It only rounds otherwise, and only in batches that the probe has already passed."""

    brevitas_block = 1

    def brevitas_plant(self, block):
        kernel = block.mlp.down_proj.brevitas.groups[0].kernel

        def in_two_halves(forward, x, bias):
            values = values_of(x)
            if len(values) < 100:
                return forward(x, bias)
            first = torch.arange(values.shape[1]) < values.shape[1] // 2
            if isinstance(x, torch.Tensor):
                return forward(x * first, bias) + forward(x * ~first, None)
            halves = [
                replace(x, codes=x.codes * own, values=values * own) for own in (first, ~first)
            ]
            return forward(halves[0], bias) + forward(halves[1], None)

        wrap_method(kernel, "forward", in_two_halves)


class RepeatedTokenIsDropped(Planted):
    def brevitas_plant(self, block):
        def embed(forward, ids):
            is_new = (ids != ids.roll(1)) | (ids != 9)
            return forward(ids) * is_new[..., None]

        wrap_method(self.get_model().model.embed_tokens, "forward", embed)
