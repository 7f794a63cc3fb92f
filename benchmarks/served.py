"""A vLLM engine in this process, on a model with random weights, which is stepped by hand."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import count
from pathlib import Path

import torch

from brevitas_vllm.numerics.bounds import layer_bound
from brevitas_vllm.numerics.linear import StoredLayer
from brevitas_vllm.numerics.specs import Scheme

from .cases import DEVICE, DTYPE, REQUESTS
from .models import MODELS, POSITIONS, PROMPTS, write_model

_CHECKED = "model.layers.0.self_attn.o_proj"
_MEMORY_LIMIT = 1.05


def check_memory(held: int, stored: Collection[StoredLayer]) -> None:
    packed = sum(t.nbytes for layer in stored for t in layer.tensors.values())
    # Marlin packs the zero-points tighter than a checkpoint does, so only the codes are a floor.
    codes = sum(layer.tensors["weight_packed"].nbytes for layer in stored)
    assert codes <= held <= _MEMORY_LIMIT * packed, f"it holds {held} bytes for {packed}"


def _check(model, stored, prompt):
    from brevitas_vllm.plugin.method import served_layers
    from brevitas_vllm.recorder.quantized import bytes_held

    check_memory(sum(map(bytes_held, served_layers(model))), stored.values())
    layer = model.get_submodule(_CHECKED)
    for tokens in (1, prompt):
        x = torch.randn(tokens, layer.input_size, device=DEVICE).to(DTYPE)
        expected, actual = stored[_CHECKED](x), layer.brevitas(x, None)
        distances = layer_bound(expected, stored[_CHECKED].scheme).compare(actual, expected.output)
        assert all(distance.ok for distance in distances.values()), distances


class Served:
    def __init__(self, folder: Path, model: str, scheme: Scheme | None) -> None:
        import vllm

        stored = write_model(folder, model, scheme)
        self._llm = vllm.LLM(
            str(folder),
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            max_num_seqs=max(REQUESTS),
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=0.05,
        )
        self._engine, self._numbers = self._llm.llm_engine, count(1)
        self._length, self._vocabulary = PROMPTS[model], MODELS[model]["vocab_size"]
        if scheme:
            self._llm.apply_model(lambda built: _check(built, stored, self._length))
        # Arithmetic on NaN may take another time than on numbers.
        self._add([0], 1, logprobs=0)
        assert math.isfinite(self._step()[0].outputs[0].cumulative_logprob)

    def close(self) -> None:
        """This ends the process groups, and so every engine in this process."""
        self._engine.engine_core.shutdown()

    def load(self) -> None:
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

    def _add(self, prompt: list[int], tokens: int, **more: int) -> str:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
        )
        name = str(next(self._numbers))
        self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return name

    def _step(self) -> list:
        while not (outputs := self._engine.step()):
            assert self._engine.has_unfinished_requests()
        return outputs

    def prefill(self) -> None:
        """The prompt is new each time, so that none of it is in the prefix cache."""
        self._add(torch.randint(self._vocabulary, (self._length,)).tolist(), 1)
        self._step()

    @contextmanager
    def decoding(self, requests: int) -> Iterator:
        """Gives a function that decodes one token for each request.

        The requests share their prompt through the prefix cache, but each goes on differently.
        """
        shared = list(range(self._length))
        self._add([*shared, 0], 1)
        self._step()
        tokens = POSITIONS - self._length - 1
        names = [self._add([*shared, own], tokens) for own in range(requests)]

        def next_tokens() -> None:
            assert len(self._step()) == requests

        while len(self._step()) < requests:
            pass
        try:
            yield next_tokens
        finally:
            self._engine.abort_request(names)
