"""Builds a model whose every tensor is seeded and uneven, so that a fault in any of them shows."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from brevitas_vllm.models.building import auto_class


def _matrix(tensor: Tensor) -> Tensor:
    """Has unit gain, and rows that differ by up to a factor of 4. It may be a stack of experts."""
    by_row = torch.rand(*tensor.shape[:-1], 1).mul(2).sub(1).exp2()
    by_column = torch.linspace(0.5, 1.5, tensor.shape[-1])
    values = torch.randn(tensor.shape) * by_row * by_column
    return values / (values.square().mean() * tensor.shape[-1]).sqrt()


def _uniform(low: float, high: float) -> Callable[[Tensor], Tensor]:
    return lambda tensor: torch.empty(tensor.shape).uniform_(low, high)


def _perturbed(tensor: Tensor) -> Tensor:
    """A norm's weight starts at 0 or at 1, as its module needs, so it stays near that."""
    start = tensor.nan_to_num(1.0)
    return start + _uniform(-0.4, 0.4)(tensor) * start.abs().where(start != 0, 1.0)


def _nudged(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0) + _uniform(-0.05, 0.05)(tensor)


# The first pattern that matches the end of a tensor's name gives its values.
_BY_NAME: dict[str, Callable[[Tensor], Tensor]] = {
    # A state then decays over a few tokens, and neither at once nor never.
    "A_log": _uniform(-1.0, 1.0),
    "dt_bias": _uniform(-3.0, -1.0),
    # A large bias would send every token to the same experts.
    r"(correction|expert|router\.|gate\.|balancing)_?bias(es)?": _nudged,
    "bias": _uniform(-0.5, 0.5),
    "sinks?": _uniform(-1.0, 2.0),
}
# The other buffers are constants, which an engine may compute by itself.
_LEARNED_BUFFERS = "bias|scalar"


def _values(name: str, tensor: Tensor, module: nn.Module) -> Tensor:
    if ending := next((each for each in _BY_NAME if re.search(f"({each})$", name)), None):
        return _BY_NAME[ending](tensor)
    if isinstance(module, nn.Embedding):
        # A head may share this weight, and larger values would leave it only one likely token.
        return torch.randn(tensor.shape) / 4
    if tensor.squeeze().ndim < 2 and not isinstance(module, nn.Linear):
        return _perturbed(tensor)
    if isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
        return _matrix(tensor.mT).mT
    is_convolution = isinstance(module, nn.modules.conv._ConvNd)
    return _matrix(tensor.flatten(1) if is_convolution else tensor).reshape(tensor.shape)


def _fill(model: Any) -> None:
    stored = model.state_dict().keys()
    buffers = [(name, each) for name, each in model.named_buffers() if name in stored]
    learned = [(name, each) for name, each in buffers if re.search(_LEARNED_BUFFERS, name)]
    for name, tensor in *model.named_parameters(), *learned:
        if tensor.is_floating_point():
            tensor.copy_(_values(name, tensor, model.get_submodule(name.rpartition(".")[0])))
    for name, table in buffers:
        # This table gives each token its experts, which must be distinct.
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), model.config.num_local_experts).argsort()
            table.copy_(order[:, : table.shape[1]])


@contextmanager
def _uninitialized_as_nan() -> Iterator[None]:
    """In deterministic mode, `torch.empty` gives NaN, and not whatever the memory held."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@torch.no_grad()
def seeded_model(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with _uninitialized_as_nan():
            model = auto_class(config).from_config(config, dtype=dtype)
        # How many numbers transformers draws can depend on the dtype.
        torch.manual_seed(1)
        _fill(model)
    return model.eval()
