"""The faults. Each is an edit of the source, with the case of the default suite that must catch it.

The kinds are those that docs/mutants.md explains. Few cases serve them all, because each case is
also run without a fault.
"""

from .attention import ATTENTION_MUTANTS
from .limits import LIMIT_MUTANTS
from .lora import LORA_MUTANTS
from .mechanisms import MECHANISM_MUTANTS
from .methods import METHOD_MUTANTS
from .mutant import Mutant, followed_by
from .regimes import REGIME_MUTANTS

QWEN2, OPT, NEOX, DEEPSEEK = (
    f"types-{name}-fp32-tp2" for name in ("qwen2", "opt", "gpt_neox", "deepseek_v2")
)
BLOOM, MX = "algorithms-bloom-fp32-tp2", "schemes-qwen2-bf16-tp2"
KERNELS = "kernels-llama-bf16-tp1_cpu"

_LOADING, _FUSED, _OPS = (
    "plugin/shard_loader.py",
    "plugin/forward/fused_linear.py",
    "plugin/forward/activation_ops.py",
)
_NAMES, _MODEL_LOADER = "plugin/served_checkpoint.py", "plugin/loading/checked_load.py"
_ATTENTION, _WORKER = "reference_platform/attention.py", "reference_platform/worker.py"
_APPLY = 'output = self._run(layer, "brevitas", self._output_size, x, bias)'
_ATTENDED = "output[first:last] = attended[0].transpose(0, 1)"
_QUANTIZER = "spec, sample = logical.layer.scheme.activations[side], logical.float_tensor"
_TENSORS = "tensors |= first.sharded_extras(self.shard, tensors)"
_INSTALL = "runner_ops.install()"


def _all_reduce(result: str) -> tuple[str, str]:
    return followed_by(
        _INSTALL,
        "from vllm.distributed import GroupCoordinator as Group",
        "total = Group.all_reduce",
        f"Group.all_reduce = lambda group, x: {result}",
    )


def _spec(change: str) -> tuple[str, str]:
    """Another activation quantizer than the checkpoint names."""
    return followed_by(
        _QUANTIZER,
        "from dataclasses import replace",
        f"spec = replace(spec, dynamic=(rule := spec.dynamic) and replace(rule, {change}))",
    )


MUTANTS: dict[str, Mutant] = {
    "names_not_mapped": Mutant("Name", NEOX, _NAMES, "in list(self._names.items()):", "in ():"),
    "gate_named_as_up": Mutant(
        "Name",
        QWEN2,
        _NAMES,
        "for part in parts])",
        "for part in parts[:: -1 if len(parts) == 2 else 1]])",
    ),
    "cut_group_restarts": Mutant(
        "Group",
        QWEN2,
        "numerics/tensors.py",
        "[:, skipped : skipped + shard.size]",
        "[:, : shard.size]",
    ),
    "cut_group_has_two_scales": Mutant(
        "Group",
        MX,
        "numerics/activations.py",
        "for piece, owner in zip(pieces, owners, strict=True) if owner == group]",
        "for piece in pieces[2 * shard.rank - local :][:1]]",
    ),
    "global_scale_of_the_first_expert": Mutant(
        "Kernel",
        "nvfp4-qwen2_moe-bf16-ep2",
        "plugin/forward/grouped_linear.py",
        "[own[0].extras[name] for own in experts]",
        "[experts[0][0].extras[name] for own in experts]",
    ),
    "scales_of_rank_0": Mutant(
        "Slice",
        MX,
        "plugin/forward/logical_layer.py",
        "return tensor[:, shard.groups(spec.group_size)]",
        "return tensor[:, : shard.group_count(spec.group_size)]",
    ),
    "multiplier_of_rank_0": Mutant(
        "Slice",
        BLOOM,
        _OPS,
        "shard.resized(sizes[index]).columns",
        ": shard.resized(sizes[index]).size",
        at=r".*\.dense(_4h_to_h)?, rank 1, .*: transform",
    ),
    "scales_merged_by_max": Mutant(
        "Fused",
        QWEN2,
        _FUSED,
        *followed_by(
            _TENSORS,
            'if self.scheme.weight.granularity == "tensor":',
            '    tensors["weight_scale"].fill_(tensors["weight_scale"].max())',
        ),
    ),
    "qkv_read_as_contiguous": Mutant(
        "QKV",
        BLOOM,
        _LOADING,
        *followed_by(
            "sources[outputs] - first_row)",
            "stored = sources[outputs] - first_row",
            "rows = self._row_orders[logical.layer.name][suffix].argsort()[stored]",
            indent=12,
        ),
        # The float bias is still loaded in the right order, so the layer itself is wrong.
        at=r".*\.query_key_value, .*: output",
    ),
    "kv_head_not_copied": Mutant(
        "QKV", QWEN2, "plugin/dense_method.py", 'getattr(layer, "num_kv_head_replicas", 1)', "1"
    ),
    "mx_scale_rounded_up": Mutant(
        "Format", MX, _OPS, *_spec('power_of_two=rule.power_of_two and "ceil"')
    ),
    "int8_scale_from_127": Mutant("Format", QWEN2, _OPS, *_spec("divisor=rule.divisor - 1")),
    "k_loaded_as_v": Mutant(
        "Loader",
        QWEN2,
        _LOADING,
        "self._output_size, *shard_id)",
        'self._output_size, *({"k": "v", "v": "k"}.get(s, s) for s in shard_id))',
    ),
    "one_wrong_vocabulary_row": Mutant(
        "Head",
        OPT,
        _LOADING,
        *followed_by(
            "layers, self._logical_layers = self._logical_layers, []",
            'if layers[0].layer.kind == "head" and layers[0].output_slice.out_indices[0]:',
            '    layers[0].tensors["weight_scale"][100] *= 1.01',
        ),
    ),
    "embedding_row_off_by_one": Mutant(
        "Head", OPT, "plugin/embedding.py", "ids[:, 0])", "ids[:, 0] - ids[:, 0].gt(150).long())"
    ),
    "bias_on_every_rank": Mutant(
        "Bias",
        OPT,
        "plugin/linear.py",
        _APPLY,
        _APPLY.replace("bias", "layer.bias"),
        at=r".*\.(out_proj|fc2), rank 0\+1, .*: output",
    ),
    "bias_dropped": Mutant(
        "Bias", QWEN2, "plugin/linear.py", _APPLY, _APPLY.replace("bias", "None")
    ),
    "norm_never_loaded": Mutant(
        "Unloaded",
        QWEN2,
        _MODEL_LOADER,
        "probes(owner)\n        yield name, tensor",
        'probes(owner)\n        if name != "model.norm.weight":\n            yield name, tensor',
    ),
    "norm_never_loaded_nor_tracked": Mutant(
        "Unloaded",
        QWEN2,
        _MODEL_LOADER,
        "loaded = load_weights(_for_the_model(tensors, model))",
        'tensors = (each for each in tensors if "l.norm" not in each[0])\n'
        "        loaded = load_weights(_for_the_model(tensors, model)) and None",
    ),
    "token_scale_from_one_rank": Mutant(
        "Local",
        QWEN2,
        "numerics/activations.py",
        "gather(summary[:, 0])",
        "summary[:, 0]",
        at=r".*\.o_proj, .*: codes",
    ),
    "rotation_dropped": Mutant("Rotation", BLOOM, _OPS, "self.kernel(x) if", "x if"),
    "rotation_without_other_ranks": Mutant(
        "Rotation",
        BLOOM,
        _OPS,
        "self._gather(x.contiguous())",
        "x.repeat(1, 2)",
        at=r".*\.dense(_4h_to_h)?, .*: transform",
    ),
    "latents_read_another_weight": Mutant(
        "MLA",
        DEEPSEEK,
        "plugin/linear.py",
        *followed_by(
            _APPLY,
            "if x.shape[0] == x.shape[-1] and x.count_nonzero() == len(x):  # vLLM's identity",
            "    output = output.bfloat16().to(output.dtype)",
        ),
    ),
    "weight_only_inputs_in_fp8": Mutant(
        "Scheme",
        QWEN2,
        _FUSED,
        "isinstance(operand, Quantized) else x,",
        "isinstance(operand, Quantized) else x.to(torch.float8_e4m3fn).to(x.dtype),",
    ),
    "pairs_summed_in_16_bits": Mutant(
        "Saturation",
        KERNELS,
        "kernels/cpu/loops/dots.py",
        "b.store(self._dot.add(b, b.load(slot), weights, words), slot)",
        "step = self._dot.add(b, self._dot.sums(None), weights, words)\n"
        "            if self._dot.sums == WORDS:\n"
        "                step = b.add(b.load(slot), b.sext(b.trunc(step, v.vector(I16)), WORDS))\n"
        "            else:\n"
        "                step = b.fadd(b.load(slot), step)\n"
        "            b.store(step, slot)",
    ),
    "kernel_wrong_for_16_tokens": Mutant(
        "Kernel",
        KERNELS,
        "kernels/cpu/matmul.py",
        *followed_by(
            "run(loops().matmul_loop(dot), fields, self._threads(tokens))",
            "out[-1] *= 1.05 if tokens == 16 and scale is not None else 1",
            indent=12,
        ),
    ),
    "quantizer_in_float32": Mutant(
        "Kernel",
        MX,
        _OPS,
        *followed_by(
            "quantized = self.kernel(x, scale, zero_point, is_padding)",
            "if self.scale is not None and self.zero_point is None and x.dtype != torch.float32:",
            "    from dataclasses import replace",
            "    from ...numerics.activations import to_codes",
            "    codes = to_codes(x.float() / self.scale, self.kernel.spec).to(x.dtype)",
            "    quantized = replace(quantized, codes=codes, values=None)",
        ),
        at=r".*\.q_proj, .*: codes",
    ),
    "argument_renamed": Mutant(
        "Drift",
        QWEN2,
        "plugin/config.py",
        "hf_config: Any = None, revision",
        "config: Any = None, revision",
        tests="test_contract and BrevitasConfig",
    ),
    "attention_in_bfloat16": Mutant(
        "Upgrade",
        QWEN2,
        _ATTENTION,
        _ATTENDED,
        f"{_ATTENDED}.bfloat16()",
        at=r".*\.attn, .*: output",
    ),
    "all_reduce_in_bfloat16": Mutant(
        "Upgrade", QWEN2, _WORKER, *_all_reduce("total(group, x.bfloat16()).to(x.dtype)")
    ),
    "decode_misses_the_first_token": Mutant(
        "Platform",
        QWEN2,
        _ATTENTION,
        "reach = self._window or queries.stop",
        "reach = self._window or queries.stop - (len(queries) == 1 < queries.stop)",
    ),
    "one_rank_sums_wrongly": Mutant(
        "Platform",
        QWEN2,
        _WORKER,
        *_all_reduce("total(group, x) * (1 + group.rank / 1000)"),
        at="all-reduce .*, rank 1, .*: output",
    ),
    "routing_weights_in_float16": Mutant(
        "Experts",
        DEEPSEEK,
        "plugin/forward/grouped_experts.py",
        "topk_weights, routing)",
        "topk_weights.half(), routing)",
        at=r"the experts of block \d, .*: output",
    ),
    "export_drops_a_rounding": Mutant(
        "Export",
        MX,
        "numerics/tensors.py",
        "return self.unpack(rows).dequantize()",
        "own = self.unpack(rows)\n"
        "        return replace(own, codes=own.codes.float()).dequantize().to(self.scale.dtype)",
    ),
    **ATTENTION_MUTANTS,
    **LORA_MUTANTS,
    **MECHANISM_MUTANTS,
    **REGIME_MUTANTS,
    **LIMIT_MUTANTS,
    **METHOD_MUTANTS,
}
