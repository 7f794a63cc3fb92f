"""What an expert computes between its two matmuls. vLLM's model says which of these it has."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu, relu, silu

# By vLLM's names. With the suffix `_no_mul`, the expert has no gate.
_ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "relu2": lambda x: relu(x).square(),
}
# The keys by which a config names its experts' activation. The first that it has counts.
_CONFIG_KEYS = "mlp_hidden_act", "hidden_activation", "hidden_act"
# From transformers' names to vLLM's, where they differ.
_VLLM_NAMES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class ExpertActivation:
    """It rounds after every step, as transformers does."""

    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def is_gated(self) -> bool:
        return not self.name.endswith("_no_mul")

    @property
    def is_known(self) -> bool:
        return self.name in _GATED or self.name.removesuffix("_no_mul") in _ELEMENTWISE

    def contradicted(self, config: Mapping[str, Any]) -> Iterator[str]:
        """The config's settings by which transformers computes another activation than this."""
        own = _GPT_OSS if self.name == "swigluoai" else self
        function = "silu" if self.name in _GATED else self.name.removesuffix("_no_mul")
        key = next((key for key in _CONFIG_KEYS if config.get(key)), None)
        if key and _VLLM_NAMES.get(config[key], config[key]) not in (function, self.name):
            yield f"{key}={config[key]}"
        for key, value in ("swiglu_limit", own.limit), ("swiglu_alpha", own.alpha):
            if isinstance(config.get(key), int | float) and config[key] not in (0, value):
                yield f"{key}={config[key]}"

    def clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit is None:
            return gate, up
        return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has the outputs of gate and then those of up, or without a gate only the latter."""
        if not self.is_gated:
            return _ELEMENTWISE[self.name.removesuffix("_no_mul")](x)
        gate, up = x.chunk(2, dim=-1)
        if self.name in _GATED:
            return _GATED[self.name](self, gate, up)
        return _ELEMENTWISE[self.name](gate) * up


# vLLM's kernels for gpt_oss have these constants built in.
_GPT_OSS = ExpertActivation("", 7.0, 1.702, 1.0)


def _swiglu(activation: ExpertActivation, gate: Tensor, up: Tensor) -> Tensor:
    gate, up = activation.clamped(gate, up)
    return silu(gate) * up


def _scaled_swiglu(activation: ExpertActivation, gate: Tensor, up: Tensor) -> Tensor:
    gate, up = activation.clamped(gate, up)
    return (up + activation.beta) * (gate * (gate * activation.alpha).sigmoid())


def _clamped_after_silu(activation: ExpertActivation, gate: Tensor, up: Tensor) -> Tensor:
    gate, up = ExpertActivation(limit=activation.limit or 7.0).clamped(silu(gate), up)
    return gate * up


_GATED: dict[str, Callable[[ExpertActivation, Tensor, Tensor], Tensor]] = {
    "silu": _swiglu,
    "swigluoai": lambda _, *x: _scaled_swiglu(_GPT_OSS, *x),
    "swigluoai_uninterleave": _scaled_swiglu,
    "swiglustep": _clamped_after_silu,
}
