"""Packing, decoding, quantizing and sharding, each against an oracle that is not our code."""

from functools import cache
from random import Random

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from safetensors.torch import load
from torch import nn

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.live_layer import LiveLayer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.kernels.choice import QUANTIZERS
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.linear import packed_weight
from brevitas_vllm.numerics.packing import pack, slice_packed, unpack
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.tensors import count_differences, mismatches
from brevitas_vllm.plugin.forward.logical_layer import shard_columns
from brevitas_vllm.quantization.presets import both
from brevitas_vllm_fixtures.building import LayerQuantization, apply_row, calibrate, quantized_model
from brevitas_vllm_fixtures.schemes import INPUT_QUANTIZERS, SCHEMES, WEIGHT_QUANTIZERS

from .fuzzing import DTYPES, VALUES, Ranks, Values, fuzzed

CPU = torch.device("cpu")


def as_bytes(codes, bits):
    """The format's definition, in Python's own integers."""
    stream = sum(code << bits * at for at, code in enumerate(codes))
    return list(stream.to_bytes(-(-len(codes) * bits // 8), "little"))


@fuzzed()
@given(
    st.integers(1, 17), st.lists(st.integers(0, (1 << 17) - 1), min_size=1, max_size=40), st.data()
)
def test_packing(bits, numbers, data):
    codes = [number % (1 << bits) for number in numbers]
    packed = pack(torch.tensor([codes, codes[::-1]]), bits)
    assert packed.tolist() == [as_bytes(codes, bits), as_bytes(codes[::-1], bits)]
    assert unpack(packed, bits, len(codes))[0].tolist() == codes
    start = data.draw(st.integers(0, len(codes) - 1))
    stop = data.draw(st.integers(start + 1, len(codes)))
    assert slice_packed(packed, bits, start, stop)[0].tolist() == as_bytes(codes[start:stop], bits)


# Each variant changes several settings at once, so that few Brevitas layers need building.
VARIANTS = [
    {"bits": 8, "float": "e4m3", "group": 32},
    {"bits": 4, "float": "e2m1", "group": 16, "scale": "ceil", "narrow_range": True},
    {"bits": 2, "float": "e5m2", "group": 7, "scale": "round", "signed": True, "dim": 0},
    {"bits": 3, "float": "e3m2", "group": 1, "floor": None, "float_to_int_impl_type": "floor"},
    {"bits": 5, "float": "e2m3", "group": 50, "scale": "midmax", "whole_zero": True, "dim": 0},
    {"bits": 6, "float": "e1m4", "group": 200, "floor": 0.3, "float_to_int_impl_type": "dpu"},
    {"bits": 7, "float": "e4m6", "group": 5, "float_to_int_impl_type": "ceil", "uncast": True},
]


def varied(side, settings, variant):
    is_int = settings[f"{side}_quant_format"] == "int"
    element = variant["float"]
    bits = variant["bits"] if is_int else 1 + int(element[1]) + int(element[3])
    kwargs = {k: variant[k] for k in ("narrow_range", "float_to_int_impl_type") if k in variant}
    settings = settings | both(group_size=variant["group"]) | {f"{side}_bit_width": bits}
    settings |= {f"{side}_kwargs": kwargs, "scaling_min_val": variant.get("floor", 1e-4)}
    grouped = settings.get(f"{side}_quant_granularity") == "per_group"
    precision = settings.get(f"{side}_scale_precision")
    if not is_int:
        settings[f"{side}_quant_format"] += f"_{element}"
    if variant.get("signed") and precision == "float_scale":
        settings[f"{side}_scale_precision"] = "signed_float_scale"
    # Brevitas has midmax only for floats, and integer zero-points not for groups of inputs.
    if precision == "po2_scale" and not (is_int and variant.get("scale") == "midmax"):
        settings["scale_rounding_func_type"] = variant.get("scale")
    if variant.get("whole_zero") and not (grouped and side == "input"):
        settings[f"quantize_{side}_zero_point"] = True
    if grouped and side == "weight":
        settings["weight_group_dim"] = variant.get("dim")
    return LayerQuantization(settings, cast=not variant.get("uncast"))


RANKS = st.integers(2, 16)
VARIANT = st.integers(0, len(VARIANTS) - 1)
# The scale searches (mse, hqo) are left out: they only change the scales' values, and the engine
# cases cover them all.
WEIGHTS = st.sampled_from([name for name in WEIGHT_QUANTIZERS if "-stats-" in name])
INPUTS = st.sampled_from([name for name in INPUT_QUANTIZERS if "-mse-" not in name])


def capture(layer, variant, dtype):
    """The exported layer, or None if export refuses it because its format overflows float16."""
    try:
        return export_layer("layer", QuantModule(layer, layer.in_features), dtype)[1]
    except RefusedError as error:
        too_wide = (VARIANTS[variant]["float"], dtype) == ("e5m2", torch.float16)
        if too_wide and "overflows the dtype" in str(error):
            return None
        raise


@cache
def weight_layer(name, variant, dtype):
    # With "stats" scaling, Brevitas recomputes the scales from the current weight in every call.
    settings = WEIGHT_QUANTIZERS[name] | {"weight_scaling_impl_type": "stats"}
    return apply_row(
        nn.Linear(37, 9, False, dtype=dtype), varied("weight", settings, VARIANTS[variant])
    )


@fuzzed(1 / 3)
@given(WEIGHTS, VARIANT, DTYPES, VALUES)
def test_weights_decode_to_those_of_brevitas(name, variant, dtype, values):
    layer = weight_layer(name, variant, dtype)
    with torch.no_grad():
        layer.weight.copy_(values.tensor(9, 37, dtype))
        expected = layer.quant_weight().value
    try:
        stored = capture(layer, variant, dtype)
    except RefusedError:
        assert not expected.isfinite().all()
    else:
        assert stored is None or torch.equal(stored.weight, expected)


WIDTH = 96


@cache
def input_quantizer(name, variant, dtype, group_size=None):
    """Brevitas' layer, and what export makes of its input quantizer."""
    group = {"group": group_size} if group_size else {}
    row = varied("input", INPUT_QUANTIZERS[name], VARIANTS[variant] | group)
    layer = apply_row(nn.Linear(WIDTH, 1, False, dtype=dtype), row)
    calibrate(layer, [layer] * row.is_static, Values().tensor(8, WIDTH, dtype)[None])
    if (stored := capture(layer, variant, dtype)) is None:
        return None
    static = stored.tensors.get("input_scale"), stored.tensors.get("input_zero_point")
    return LiveLayer(QuantModule(layer, WIDTH), CPU), stored.scheme.input, static


@pytest.mark.parametrize(
    "name",
    [
        "float-static-float_scale-stats-per_tensor-sym",  # its largest value is 114688
        "float_ocp-dynamic-po2_scale-stats-per_row-sym",  # its divisor rounds up to 65536
    ],
)
def test_counterexamples_whose_constants_overflow_float16_are_refused(name):
    row = varied("input", INPUT_QUANTIZERS[name], VARIANTS[2])
    layer = apply_row(nn.Linear(WIDTH, 1, False, dtype=torch.float16), row)
    x = Values().tensor(8, WIDTH, torch.float16)[None]
    calibrate(layer, [layer] * row.is_static, x)
    assert capture(layer, 2, torch.float16) is None


@fuzzed()
@given(INPUTS, VARIANT, DTYPES, st.integers(1, 4), VALUES)
def test_activations_get_the_codes_of_brevitas(name, variant, dtype, tokens, values):
    assume(input_quantizer(name, variant, dtype))
    live, spec, static = input_quantizer(name, variant, dtype)
    x = values.tensor(tokens, WIDTH, dtype)
    theirs = live(x)
    for kind in (kind for kind in QUANTIZERS if kind.supports(spec, dtype, CPU)):
        quantizer = kind(spec, Shard(WIDTH), None)
        quantizer.with_values = True
        ours = quantizer(x, *static)
        assert not any(count_differences(ours, theirs.quantized).values()), kind.name
        assert mismatches(ours.dequantize(), theirs.x) == 0, kind.name


@fuzzed()
@given(INPUTS, st.integers(1, 42), DTYPES, st.integers(1, 3), st.integers(16, 200), VALUES, RANKS)
def test_shards_of_an_input_make_up_the_whole(name, group_size, dtype, tokens, width, values, size):
    key = name, group_size % len(VARIANTS), dtype, group_size if "per_group" in name else None
    assume(input_quantizer(*key))
    live, spec, static = input_quantizer(*key)
    x, ranks = values.tensor(tokens, width, dtype), Ranks(size)
    edges = [width * rank // size for rank in range(size + 1)]

    def work(rank):
        mine, shard = x[:, edges[rank] : edges[rank + 1]], Shard(width, rank, size)
        return quantize(mine, spec, *static, shard=shard, gather=ranks.all_gather).dequantize()

    with torch.no_grad():
        whole = live.proxy("input")(x[None]).value[0]
    assert mismatches(torch.cat(ranks.run(work), dim=1), whole) == 0
    # Ranks communicate only if a scale's group spans them, and then gather a few numbers per token.
    cut = spec.dynamic and any(edge % (spec.group_size or width) for edge in edges[1:-1])
    assert len(ranks.gathers) == bool(cut)
    assert all(shape[1] <= 6 for shape in ranks.gathers)


@fuzzed(1 / 30, at_least=50)
@given(WEIGHTS, VARIANT, st.integers(1, 40), st.integers(16, 120), RANKS)
def test_shards_of_a_weight_make_up_the_whole(name, variant, group_size, width, size):
    group = {"group": group_size, "dim": 1}
    row = varied("weight", WEIGHT_QUANTIZERS[name], VARIANTS[variant] | group)
    module = nn.Linear(width, 3, False)
    module.weight.data = Values().tensor(3, width, torch.float32)
    module = apply_row(module, row)
    layer, stored = export_layer("layer", QuantModule(module, width), torch.float32)
    pieces = []
    for shard in Shard(width, 0, size).of_all_ranks():
        own = {
            key: shard_columns(layer, key, stored.tensors[key], shard) for key in layer.row_widths()
        }
        assert {key: tensor.shape[1] for key, tensor in own.items()} == layer.row_widths(shard)
        pieces.append(packed_weight(layer.scheme.weight, own, shard).decode())
    assert torch.equal(torch.cat(pieces, dim=1), module.quant_weight().value)


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    """It has static scales, so that its extras matter too."""
    folder, rows = tmp_path_factory.mktemp("bits"), [SCHEMES["w8a8-static-asym"], SCHEMES["w4a16"]]
    export(quantized_model("llama", torch.bfloat16, rows), folder)
    return folder


def _meaning(tensors):
    return {
        name: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes())
        for name, x in tensors
    }


@fuzzed(share=0.5)
@given(st.data())
def test_a_flipped_bit_is_refused_or_changes_nothing(small_checkpoint, data):
    files = {file: file.read_bytes() for file in sorted(small_checkpoint.rglob("*.safetensors"))}
    file = data.draw(st.sampled_from(list(files)))
    damaged = bytearray(files[file])
    # The header is a small part of a file, and has most of the ways to go wrong.
    header_end = 8 + int.from_bytes(damaged[:8], "little")
    start, stop = data.draw(st.sampled_from([(0, header_end), (header_end, len(damaged))]))
    bit = Random(data.draw(st.integers())).randrange(8 * start, 8 * stop)
    damaged[bit // 8] ^= 1 << bit % 8
    try:
        file.write_bytes(damaged)
        checkpoint = open_checkpoint(small_checkpoint)
        parts = checkpoint.weights, checkpoint.extras
        read = _meaning((name, part.read(name)) for part in parts for name in part.names())
    except RefusedError:
        return
    finally:
        file.write_bytes(files[file])
    assert read == _meaning(pair for content in files.values() for pair in load(content).items())
