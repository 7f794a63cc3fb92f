"""Prefill and decode inside vLLM beside a bf16 model, and what the digests add to a load."""

from copy import copy
from functools import cache
from importlib.util import find_spec
from itertools import count

import pytest
import torch

from brevitas_vllm.numerics.bounds import layer_bound
from brevitas_vllm.numerics.linear import StoredLayer

from .cases import DECODE_TARGETS, DEVICE, DTYPE, SCHEMES, random_weight
from .peers import prepare_vllm

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

# Llama 3.2 3B's blocks. Its vocabulary is cut with its depth, or the float head would dominate.
_SHAPE = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24}
_SHAPE |= {"num_key_value_heads": 8, "vocab_size": 1024, "max_position_embeddings": 1024}
_BLOCKS, _PROMPT = {"cpu": (2, 32), "cuda": (28, 512)}[DEVICE.type]
_CHECKED = "model.layers.0.self_attn.o_proj"
_MEMORY_LIMIT = 1.05
# The digests may add a tenth to a load.
_LOAD_TARGET = 0.91


def _write_model(folder, scheme):
    """Random weights. Returns the quantized layers."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from brevitas_vllm.checkpoint.dtypes import dtype_name
    from brevitas_vllm.checkpoint.headers import CheckpointHeaders
    from brevitas_vllm.checkpoint.schema import Layer, make_manifest
    from brevitas_vllm.checkpoint.writer import write_extras, write_weights

    config = LlamaConfig(**_SHAPE, num_hidden_layers=_BLOCKS, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {
            k: t.shape for k, t in AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    tensors, stored, layers = {}, {}, []
    for key, shape in shapes.items():
        name = key.removesuffix(".weight")
        if scheme and name.endswith("_proj"):
            weight = random_weight(scheme.weight, *shape)
            layers.append(Layer(name, scheme, *shape))
            own = {
                part: getattr(weight, part.removeprefix("weight_"))
                for part in layers[-1].row_widths()
            }
            stored[name] = StoredLayer(scheme, shape[1], own)
            tensors |= {f"{name}.{part}": tensor for part, tensor in own.items()}
        else:
            size = 1 / shape[1] ** 0.5 if name.endswith("_proj") else 1
            tensors[key] = torch.empty(shape, dtype=DTYPE, device=DEVICE).uniform_(-size, size)
    if scheme:
        config.quantization_config = make_manifest(layers, dtype_name(DTYPE)).to_json()
    digests = write_weights(tensors.items(), folder)
    config.save_pretrained(folder)
    if scheme:
        write_extras({}, folder, digests)
        CheckpointHeaders(folder, being_written=True).write_records()
    return stored


def _check(model, stored):
    from brevitas_vllm.plugin.method import served_layers
    from brevitas_vllm.recorder.quantized import bytes_held

    packed = sum(t.nbytes for layer in stored.values() for t in layer.tensors.values())
    # Marlin packs the zero-points tighter than a checkpoint does, so only the codes are a floor.
    codes = sum(layer.tensors["weight_packed"].nbytes for layer in stored.values())
    assert codes <= sum(map(bytes_held, served_layers(model))) <= _MEMORY_LIMIT * packed
    for tokens in (1, _PROMPT):
        x = torch.randn(tokens, _SHAPE["hidden_size"], device=DEVICE).to(DTYPE)
        expected, actual = stored[_CHECKED](x), model.get_submodule(_CHECKED).brevitas(x, None)
        distances = layer_bound(expected, stored[_CHECKED].scheme).compare(actual, expected.output)
        assert all(distance.ok for distance in distances.values()), distances


class _Served:
    """An engine in this process, which is stepped by hand."""

    def __init__(self, folder, scheme):
        import vllm

        stored = _write_model(folder, scheme)
        llm = vllm.LLM(
            str(folder),
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_num_seqs=1,
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=0.05,
        )
        torch.set_num_threads(1)
        if scheme:
            llm.apply_model(lambda model: _check(model, stored))
        self._engine, self._numbers = llm.llm_engine, map(str, count())
        self._sampling = lambda tokens: vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )

    def load(self):
        """Builds and loads the model once more. The files are in the page cache by now."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        config = copy(self._engine.vllm_config)
        config.compilation_config = copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}
        config.quant_config = config.get_quantization_config(
            config.model_config, config.load_config
        )
        with set_current_vllm_config(config):
            get_model(vllm_config=config)

    def _begin(self, tokens):
        self._request = next(self._numbers)
        prompt = {"prompt_token_ids": list(range(_PROMPT))}
        self._engine.add_request(self._request, prompt, self._sampling(tokens))

    def next_token(self):
        while not self._engine.step():
            assert self._engine.has_unfinished_requests()

    def prefill(self):
        self._begin(1)
        self.next_token()

    def begin_decoding(self):
        self._begin(_SHAPE["max_position_embeddings"] - _PROMPT)
        self.next_token()

    def end_decoding(self):
        self._engine.abort_request([self._request])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    prepare_vllm()
    return cache(lambda name: _Served(tmp_path_factory.mktemp("model"), SCHEMES.get(name)))


@pytest.mark.parametrize("name", SCHEMES)
def test_decode(timed, served, name):
    engines = served(name), served(None)
    for engine in engines:
        engine.begin_decoding()
    target = DECODE_TARGETS.get(name)
    timed(*(engine.next_token for engine in engines), float_dtype="bf16", ours=True, target=target)
    for engine in engines:
        engine.end_decoding()


@pytest.mark.parametrize("name", SCHEMES)
def test_prefill(timed, served, name):
    timed(served(name).prefill, served(None).prefill, float_dtype="bf16", ours=True)


@pytest.mark.parametrize("name", SCHEMES)
def test_load(timed, served, name):
    from brevitas_vllm.checkpoint.digests import Digests
    from brevitas_vllm.utils.patching import replaced_attributes

    def without_digests():
        with replaced_attributes(Digests, check=lambda *_: None):
            served(name).load()

    timed(
        served(name).load, without_digests, float_dtype="no digests", ours=True, target=_LOAD_TARGET
    )
