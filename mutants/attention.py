"""Faults in quantized attention and in the FP8 KV cache."""

from .mutant import Mutant, followed_by

CASE, WORKLOADS = "attention-llama-fp32-tp2", "attention-mistral-bf16-tp1_workloads"
_KIND, _PLUGIN, _QUANTIZERS = (
    "Quantized attention",
    "plugin/attention/building.py",
    "plugin/attention/quantizers.py",
)
_SET_SCALES = "set_cache_scales(layer, quantizers)"
# Block 2 is the first with an FP8 cache, and block 6 the first with a quantized softmax.
_FP8_CACHE, _SOFTMAX = (
    r".*\.2\.self_attn\.attn, .*: output",
    r".*\.6\.self_attn\.softmax, .*: output",
)

ATTENTION_MUTANTS: dict[str, Mutant] = {
    "kv_scale_left_at_1": Mutant(
        _KIND, CASE, _PLUGIN, *followed_by(_SET_SCALES, "layer._v_scale.fill_(1)"), at=_FP8_CACHE
    ),
    "kv_scales_swapped": Mutant(
        _KIND,
        CASE,
        _PLUGIN,
        *followed_by(
            _SET_SCALES, "layer._k_scale, layer._v_scale = layer._v_scale, layer._k_scale"
        ),
        at=_FP8_CACHE,
    ),
    "key_and_value_quantizers_swapped": Mutant(
        _KIND,
        CASE,
        _QUANTIZERS,
        *followed_by(
            "self.cached_as_codes = False",
            'k, v = self.of["key"], self.of["value"]',
            "k.input_scale, v.input_scale = v.input_scale, k.input_scale",
        ),
        at=r".*\.0\.self_attn\.key, .*: codes",
    ),
    "query_quantized_before_scaling": Mutant(
        _KIND,
        CASE,
        _QUANTIZERS,
        'rows * self._scale if operand == "query" else rows\n'
        "        return values_of(quantizer(rows)).view(x.shape)",
        "rows\n        return values_of(quantizer(rows)).view(x.shape) "
        '* self._scale ** (operand == "query")',
        at=r".*\.0\.self_attn\.query, .*: input",
    ),
    "query_scaled_twice": Mutant(
        _KIND,
        CASE,
        _PLUGIN,
        '{**arguments, "scale": 1.0}',
        "dict(arguments)",
        at=r".*\.0\.self_attn\.attn, .*: output",
    ),
    "keys_not_rotated": Mutant(
        _KIND,
        CASE,
        _QUANTIZERS,
        "if quantizer.rotation else rows",
        'if quantizer.rotation and operand != "key" else rows',
        at=r".*\.9\.self_attn\.key, .*: input",
    ),
    "softmax_left_in_float": Mutant(
        _KIND,
        CASE,
        "plugin/attention/softmax_backend.py",
        'quantizers.of["softmax"].fake_quantize',
        "torch.clone",
        at=_SOFTMAX,
    ),
    "scores_not_rounded": Mutant(
        _KIND,
        "attention-qwen2-bf16-tp2",
        "kernels/attention.py",
        "attend(queries, key, value, visible, self.softmax)",
        "attend(queries.float(), key.float(), value.float(), visible, "
        "lambda p: self.softmax(p.to(key.dtype)).float())",
        at=_SOFTMAX,
    ),
    "softmax_window_too_long": Mutant(
        _KIND,
        WORKLOADS,
        "plugin/attention/softmax_backend.py",
        "self._window = sliding_window",
        "self._window = sliding_window + 1",
        at=_SOFTMAX,
        workload="prefix",
    ),
}
