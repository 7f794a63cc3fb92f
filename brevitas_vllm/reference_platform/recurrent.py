"""Recurrent layers in plain torch, a token at a time: Mamba-2, gated delta and short convolution.

vLLM keeps their projections, norms and state cache. Only the scan over the tokens is replaced.
A request's state is in one block of the cache. With speculation it has a further block for each
draft, and block `n` gets the state of `n` tokens before the step's end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata

from ..vllm_compat import Feature, require
from ..vllm_compat.contract import Contract
from ..vllm_compat.contracts.reference_platform import (
    CACHE_SPEC,
    CHECKPOINT_ALIGNMENT,
    GATED_DELTA_SCAN,
    MAMBA2_SCAN,
    PREFILL_ALIGNMENT,
    RECURRENT_BACKEND,
    SHORT_CONV_SCAN,
)
from .attention import MetadataBuilder

# Given the state and the index of a token in the request's chunk, the next state and the output.
_Update = Callable[[Tensor, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Chunk:
    """The tokens of one request in a step."""

    rows: slice
    end: int  # the request's length after them
    blocks: list[int]
    # With prefix caching: the last cache block that they fill, and how many tokens lie beyond it.
    filled: tuple[int, int] | None

    @property
    def count(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def is_first(self) -> bool:
        return self.end == self.count


class ChunkBuilder(MetadataBuilder):
    def _chunks(self, batch: CommonAttentionMetadata) -> Iterator[Chunk]:
        starts, size = batch.query_start_loc.tolist(), self.kv_cache_spec.block_size
        caches_prefixes = self.vllm_config.cache_config.enable_prefix_caching
        for request, end in enumerate(batch.seq_lens[: len(starts) - 1].tolist()):
            table, rows = batch.block_table_tensor[request], slice(*starts[request : request + 2])
            # With prefix caching, vLLM's runner has copied the state to the last token's block.
            first = (end - 1) // size if caches_prefixes else 0
            blocks = table[first : first + 1 + self.vllm_config.num_speculative_tokens].tolist()
            fills = caches_prefixes and end % size < rows.stop - rows.start
            filled = (int(table[end // size - 1]), end % size) if fills else None
            yield Chunk(rows, end, blocks, filled)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *_: Any, **__: Any) -> Any:
        return list(self._chunks(common_attn_metadata))


class RecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "REFERENCE_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[ChunkBuilder]:
        return ChunkBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def _chunks_of(layer: Any) -> list[Chunk]:
    """A profiling run has none."""
    metadata: Any = get_forward_context().attn_metadata
    layer.brevitas_chunks = metadata[layer.prefix] if metadata else []
    return list(layer.brevitas_chunks)


def _convolve(layer: Any, conv: Any, x: Tensor, chunk: Chunk) -> Tensor:
    """A causal convolution of each channel, in float32. Its state is the last few inputs."""
    history = conv.weight.shape[-1] - 1
    states = layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT
    before = states[chunk.blocks[0], :, :history]
    inputs = torch.cat([torch.zeros_like(before) if chunk.is_first else before, x[chunk.rows].T], 1)
    for back, block in enumerate(chunk.blocks[: chunk.count]):
        states[block, :, :history] = inputs[:, chunk.count - back :][:, :history]
    bias = None if conv.bias is None else conv.bias.float()
    return conv1d(inputs.float(), conv.weight.float(), bias, groups=len(inputs)).T


def _widened(x: Tensor) -> Tensor:
    """For the decay, and so the state. Their rounding errors add up over a chunk's tokens."""
    return x.double() if x.dtype == torch.float32 else x.float()


def _scan(layer: Any, chunk: Chunk, update: _Update) -> Tensor:
    states, outputs = layer.kv_cache[1], []
    state = states[chunk.blocks[0]].float()
    state = torch.zeros_like(state) if chunk.is_first else state
    for token in range(chunk.count):
        state, output = update(state, token)
        outputs.append(output)
        if (back := chunk.count - 1 - token) < len(chunk.blocks):
            states[chunk.blocks[back]] = state
    return torch.stack(outputs)


def _by_head(x: Tensor, size: int, heads: int) -> Tensor:
    """As [tokens, heads, size]. Neighbouring heads share a group's values."""
    grouped = x.unflatten(1, (-1, size))
    return torch.repeat_interleave(grouped, heads // grouped.shape[1], dim=1)


def _mamba2_chunk(layer: Any, projected: Tensor, chunk: Chunk) -> Tensor:
    heads, width = layer.tped_dt_size, layer.tped_intermediate_size
    _, mixed, dt = projected.split([width, layer.tped_conv_size, heads], dim=1)
    x, b, c = layer.split_hidden_states_B_C_fn(silu(_convolve(layer, layer.conv1d, mixed, chunk)))
    x = _by_head(x, layer.head_dim, heads)
    b, c = (_by_head(each, layer.ssm_state_size, heads) for each in (b, c))
    dt = softplus(_widened(dt[chunk.rows]) + layer.dt_bias)[..., None]
    decay, inputs = (dt * layer.A[:, None]).exp()[..., None], (dt * x)[..., None]

    def update(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        state = state * decay[token] + inputs[token] * b[token, :, None]
        return state, (state * c[token, :, None]).sum(-1)

    return torch.flatten(_scan(layer, chunk, update) + layer.D[:, None] * x, 1)


def mamba2(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    output.zero_()
    for chunk in _chunks_of(layer):
        output[chunk.rows] = _mamba2_chunk(layer, projected_states, chunk)


def _gated_delta_chunk(layer: Any, mixed: Tensor, b: Tensor, a: Tensor, chunk: Chunk) -> Tensor:
    heads, keys = b.shape[1], layer.key_dim // layer.tp_size
    q, k, v = silu(_convolve(layer, layer.conv1d, mixed, chunk)).tensor_split([keys, 2 * keys], 1)
    q, k = (_by_head(each, layer.head_k_dim, heads) for each in (q, k))
    q, k = (each * (each.square().sum(-1, True) + 1e-6).rsqrt() for each in (q, k))
    q, v = q * layer.head_k_dim**-0.5, _by_head(v, layer.head_v_dim, heads)
    beta = b[chunk.rows, :, None].float().sigmoid() * getattr(layer, "beta_scale", 1.0)
    decay = (-layer.A_log.float().exp() * softplus(_widened(a[chunk.rows]) + layer.dt_bias)).exp()

    def update(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        state, key = state * decay[token, :, None, None], k[token, :, None]
        correction = beta[token] * (v[token] - (state * key).sum(-1))
        state = state + correction[..., None] * key
        return state, (state * q[token, :, None]).sum(-1)

    return _scan(layer, chunk, update)


def gated_delta(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    core_attn_out.zero_()
    for chunk in _chunks_of(layer):
        core_attn_out[chunk.rows] = _gated_delta_chunk(layer, mixed_qkv, b, a, chunk)


def short_conv(layer: Any, hidden_states: Tensor, output: Tensor) -> None:
    b, c, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    gated, convolved = b * x, torch.zeros_like(x)
    for chunk in _chunks_of(layer):
        convolved[chunk.rows] = _convolve(layer, layer.conv, gated, chunk)
    output.copy_(layer.out_proj(c * convolved)[0])


# For each class of layer, what takes the place of the method that would launch its kernels.
_SCANS: dict[Contract, Callable[..., None]] = {
    MAMBA2_SCAN: mamba2,
    GATED_DELTA_SCAN: gated_delta,
    SHORT_CONV_SCAN: short_conv,
}


def recurrent_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, MambaBase)]


def lacking_layers(model: nn.Module) -> set[str]:
    layers = recurrent_layers(model)
    if not layers:
        return set()
    require(Feature.REFERENCE_RECURRENT)
    known = tuple(contract.owner() for contract in _SCANS)
    unknown = (each for each in layers if not isinstance(each, known))
    activations = {getattr(each, "activation", "silu") for each in layers} - {"silu", "swish"}
    return {f"the recurrent layer {type(each).__name__}" for each in unknown} | {
        f"recurrent layers with the activation {name}" for name in activations
    }


def use_recurrent_backend(model: nn.Module) -> None:
    """It is set on each layer's own class, since a subclass such as OLMo's may name another."""
    for kind in set(map(type, recurrent_layers(model))):
        RECURRENT_BACKEND.set(lambda _: RecurrentBackend, kind)


def roll_back(layer: Any, num_rejected: list[int]) -> None:
    """Take each request's rejected drafts out of its state."""
    for chunk, rejected in zip(layer.brevitas_chunks, num_rejected, strict=True):
        for states in layer.kv_cache:
            # Other requests may start from a full block, so it must have the state at its end.
            if chunk.filled and rejected <= chunk.filled[1] < len(chunk.blocks):
                states[chunk.filled[0]] = states[chunk.blocks[chunk.filled[1]]]
            states[chunk.blocks[0]] = states[chunk.blocks[rejected]]


@cache
def install() -> None:
    for contract, scan in _SCANS.items():
        contract.set(scan, kind := contract.owner())
        for alignment in filter(Contract.holds, (CHECKPOINT_ALIGNMENT, PREFILL_ALIGNMENT)):
            alignment.set(lambda _: None, kind)
        if PREFILL_ALIGNMENT.holds():
            CACHE_SPEC.set(CACHE_SPEC.get(), kind)
