"""Each name, signature and behaviour of vLLM that the plugin relies on. None needs weights."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from . import drift
from .contracts import ATTRIBUTES, CALLS, OVERRIDES, REPLACED
from .fuzzing import Ranks
from .layer_harness import Shape, as_group, platform
from .results import MismatchError

IMPORTS = drift.imported_names()


@pytest.fixture(autouse=True)
def _on_a_platform():
    platform()


def needed_by(*users):
    for_reference = all("reference_platform" in user or "_ops:" in user for user in users)
    if for_reference and platform().name != "ReferencePlatform":
        pytest.skip("only the reference platform relies on it")


def short(name):
    return name.partition(":")[2]


def row_id(theirs, ours):
    """A class that we derive from again must not change the names of its first row's tests."""
    first = next(row[1] for row in OVERRIDES if row[0] == theirs)
    return short(theirs) if ours == first else f"{short(theirs)}-{short(ours)}"


@pytest.mark.parametrize("name", IMPORTS, ids=lambda name: name.replace(":", "."))
def test_contract_import(name):
    needed_by(*IMPORTS[name])
    drift.resolve(name)


@pytest.mark.parametrize("name", CALLS, ids=short)
def test_contract_call(name):
    drift.check_call(name, CALLS[name])


@pytest.mark.parametrize("name", REPLACED, ids=short)
def test_contract_replaced(name):
    needed_by(name)
    drift.check_replaced(name, REPLACED[name])


@pytest.mark.parametrize(
    ("theirs", "ours", "method"),
    [
        pytest.param(theirs, f"brevitas_vllm.{ours}", method, id=f"{row_id(theirs, ours)}.{method}")
        for theirs, ours, methods in OVERRIDES
        for method in methods.split()
    ],
)
def test_contract_override(theirs, ours, method):
    needed_by(ours)
    drift.check_override(theirs, ours, method)


@pytest.mark.parametrize("row", OVERRIDES, ids=lambda row: row_id(*row[:2]))
def test_contract_abstract_methods(row):
    needed_by(row[1])
    drift.check_complete(row[0], f"brevitas_vllm.{row[1]}")


@pytest.mark.parametrize("name", ATTRIBUTES, ids=short)
def test_contract_attributes(name):
    drift.check_attributes(name, ATTRIBUTES[name])


def relied_on(behaviour, found, expected):
    if found != expected:
        raise MismatchError(f"vLLM no longer {behaviour}: expected {expected}, found {found}")


def test_contract_plugin_is_loaded():
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    found = "brevitas" in QUANTIZATION_METHODS
    relied_on("loads our entry point (is it missing from VLLM_PLUGINS?)", found, True)


@pytest.fixture
def on_rank_1():
    """Builds one of vLLM's float layers, as the second of two ranks."""
    ranks = Ranks(2)
    ranks.rank_in_group = 1
    with as_group(ranks):
        yield lambda kind, *parts: Shape(kind, 2, 4, parts, bias=True).build()


@pytest.mark.parametrize(
    ("kind", "parts", "shard_id", "height", "expected"),
    [
        ("column", (4,), (), 4, [3, 4]),
        ("row", (2,), (), 2, [1, 2]),
        ("merged", (2, 4), (1,), 4, [0, 3, 4]),
        ("qkv", (4, 1), ("k",), 1, [0, 0, 1, 0]),
        ("qkv", (4, 2), (), 8, [3, 4, 6, 8]),
        ("head", (34,), (), 34, [33, 34] + [0] * 30),
    ],
    ids=["column", "row", "merged", "copied_kv_head", "fused_on_disk", "padded_vocabulary"],
)
def test_contract_loader_picks_rows(on_rank_1, kind, parts, shard_id, height, expected):
    probe = nn.Parameter(torch.zeros(len(expected), 1, dtype=torch.int64), requires_grad=False)
    probe.output_dim = 0
    on_rank_1(kind, *parts).weight_loader(probe, torch.arange(1, height + 1)[:, None], *shard_id)
    relied_on("shards any parameter by its output_dim", probe.flatten().tolist(), expected)


def spy_on(layer):
    calls = []

    def apply(layer, x, bias=None):
        calls.append((x.tolist(), bias))
        return x.new_zeros(len(x), len(layer.weight))

    layer.quant_method = SimpleNamespace(apply=apply)
    return calls


def test_contract_only_the_first_rank_adds_a_bias(on_rank_1):
    layer = on_rank_1("row", 2)
    calls, layer.reduce_results = spy_on(layer), False
    layer(torch.ones(1, 2))
    relied_on("keeps a row-parallel bias from later ranks", calls, [([[1, 1]], None)])


def test_contract_logits_come_from_the_method(on_rank_1):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    head, processor = on_rank_1("head", 34), LogitsProcessor(34)
    calls, head.tp_size = spy_on(head), 1
    LogitsProcessor._apply_head(processor, head, torch.ones(1, 4), None)
    relied_on("asks the head's method for logits", calls, [([[1] * 4], None)])


def test_contract_mla_asks_the_method_for_its_weight(on_rank_1):
    from vllm.model_executor.layers.attention import mla_attention

    layer = on_rank_1("column", 4)
    calls = spy_on(layer)
    mla_attention.get_and_maybe_dequant_weights(layer)
    relied_on("multiplies kv_b_proj by an identity", calls, [(torch.eye(4).tolist(), None)])


def test_contract_loader_can_track_weights():
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import DefaultModelLoader

    class Config(SimpleNamespace):
        def __getattr__(self, _):
            return None

    model, loader, received, refusal = nn.Linear(1, 1), DefaultModelLoader(LoadConfig()), [], ""
    model.load_weights = lambda weights: received.extend(weights) or {"weight"}
    loader.get_all_weights, loader.enable_weights_track = lambda *_: ["ours"], True
    with as_group(Ranks(1)):
        try:
            loader.load_weights(model, Config(quantization="any"))
        except ValueError as error:
            refusal = str(error)
    relied_on("reads tensors through get_all_weights", received, ["ours"])
    relied_on("raises ValueError for an unfilled parameter", "bias" in refusal, True)


def test_contract_reload_finds_layers_through_modules():
    from vllm.model_executor.model_loader import reload

    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    reload.record_metadata_for_reloading(model)
    model.modules = lambda: iter([model[0]])
    reload.initialize_layerwise_reload(model)
    emptied = [layer.weight.is_meta for layer in model]
    relied_on("reloads just the layers that `modules` lists", emptied, [True, False])


def test_contract_additional_config_is_in_the_compile_key():
    from vllm.config import VllmConfig

    keys = {repr(VllmConfig(additional_config={"brevitas": x}).compile_factors()) for x in "aab"}
    relied_on("keys its compile cache on additional_config", len(keys), 2)


def test_contract_the_schemes_are_in_the_compile_key(tmp_path):
    from transformers import MistralConfig
    from vllm.config import ModelConfig

    MistralConfig(architectures=["MistralForCausalLM"]).save_pretrained(tmp_path)
    config, keys = ModelConfig(str(tmp_path), skip_tokenizer_init=True), set()
    for scheme in "aab":
        config.hf_config.quantization_config = {"schemes": {"0": {"weight": scheme}}}
        keys.add(repr(config.compile_factors()))
    relied_on("keys its compile cache on the quantization_config", len(keys), 2)


def test_contract_the_dtype_is_resolved_by_a_global_function():
    from vllm.config import ModelConfig

    found = "_get_and_verify_dtype" in ModelConfig.__post_init__.__code__.co_names
    relied_on("looks `_get_and_verify_dtype` up when it builds a model's config", found, True)
