"""Each name, signature and behaviour of vLLM that the plugin relies on. None needs weights."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from brevitas_vllm.vllm_compat import Feature
from brevitas_vllm.vllm_compat.contracts import CONTRACTS
from brevitas_vllm.vllm_compat.contracts.serving import RESOLVE_DTYPE

from .fuzzing import Ranks
from .imports import import_contracts, importers
from .layer_harness import Shape, as_group, platform
from .results import MismatchError

IMPORTERS = importers()
ALL = [*CONTRACTS, *import_contracts(IMPORTERS, {contract.path for contract in CONTRACTS})]


@pytest.fixture(autouse=True)
def _on_a_platform():
    platform()


@pytest.mark.parametrize("contract", ALL, ids=lambda contract: contract.label)
def test_contract(contract):
    features = {contract.feature, *IMPORTERS.get(contract.path, ())}
    is_reference = platform().name == "ReferencePlatform"
    if not is_reference and all(each.is_of_reference_platform for each in features):
        pytest.skip("only the reference platform relies on it")
    if problem := contract.problem():
        why = f" {contract.why}" * bool(contract.why)
        raise MismatchError(f"{problem}. This affects {'; '.join(sorted(features))}.{why}")


def relied_on(behaviour, found, expected, feature=Feature.SERVING):
    if found != expected:
        problem = f"vLLM no longer {behaviour}: expected {expected}, found {found}"
        raise MismatchError(f"{problem}. This affects {feature}.")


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
    relied_on(
        "multiplies kv_b_proj by an identity", calls, [(torch.eye(4).tolist(), None)], Feature.MLA
    )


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
    relied_on(
        "reloads just the layers that `modules` lists", emptied, [True, False], Feature.RELOADING
    )


def test_contract_additional_config_is_in_the_compile_key():
    from vllm.config import VllmConfig

    keys = {repr(VllmConfig(additional_config={"brevitas": x}).compile_factors()) for x in "aab"}
    relied_on("keys its compile cache on additional_config", len(keys), 2, Feature.ATTENTION)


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

    # Its own contract says so if the function is gone.
    found = RESOLVE_DTYPE.name in ModelConfig.__post_init__.__code__.co_names
    relied_on("calls that function as it builds a model's config", found, RESOLVE_DTYPE.holds())
