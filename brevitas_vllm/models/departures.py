"""Makes a transformers model compute what vLLM's model of the same type does."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import XIELUActivation

# In a config, the departures that the model had been given when it was evaluated.
FOLLOWED = "vllm_departures"
# A config with the wider window keeps the one here that vLLM must be given.
_STORED_WINDOW = "vllm_sliding_window"
_DEFAULT_EPSILON = 1e-6
# Each function below yields the edits that a model still needs.
Edits = Iterator[Callable[[], object]]


def _wider_window(model: Any) -> Edits:
    config = model.config.get_text_config()

    def widen() -> None:
        window = config.sliding_window
        config.update({_STORED_WINDOW: window, "sliding_window": window + 1})
        for module in model.modules():
            if getattr(module, "sliding_window", None) == window:
                module.sliding_window = window + 1

    is_cohere = config.model_type in ("cohere2", "cohere2_moe")
    if (
        is_cohere
        and "sliding_attention" in config.layer_types
        and _STORED_WINDOW not in vars(config)
    ):
        yield widen


def _latent_epsilon(model: Any) -> Edits:
    wanted = getattr(model.config.get_text_config(), "rms_norm_eps", _DEFAULT_EPSILON)
    for name, module in model.named_modules():
        is_latent = name.endswith((".q_a_layernorm", ".kv_a_layernorm"))
        if is_latent and getattr(module, "variance_epsilon", None) == _DEFAULT_EPSILON != wanted:
            yield partial(setattr, module, "variance_epsilon", wanted)


class Bfloat16Xielu(XIELUActivation):
    def forward(self, input: Tensor) -> Tensor:
        narrow = copy.copy(self)
        narrow._parameters = {key: x.bfloat16() for key, x in self.named_parameters()}  # type: ignore[misc]
        narrow._buffers = {key: x.bfloat16() for key, x in self.named_buffers()}
        return XIELUActivation.forward(narrow, input).to(input.dtype)


def _bfloat16_xielu(model: Any) -> Edits:
    def narrow(module: Any) -> None:
        # A new module would lose the hook that offloads this one's parameters.
        module.__class__ = Bfloat16Xielu
        if "_old_forward" in vars(module):  # That hook calls this.
            module._old_forward = MethodType(Bfloat16Xielu.forward, module)

    for module in model.modules():
        if type(module) is XIELUActivation and module.alpha_p.dtype != torch.bfloat16:
            yield partial(narrow, module)


def _exact_gelu(model: Any) -> Edits:
    for name, module in model.named_modules():
        if type(module).__name__ == "BloomGelu":
            yield partial(model.set_submodule, name, nn.GELU())


EDITS: Mapping[str, Callable[[Any], Edits]] = {
    "wider-window": _wider_window,
    "latent-epsilon": _latent_epsilon,
    "bfloat16-xielu": _bfloat16_xielu,
    "exact-gelu": _exact_gelu,
}


def recorded_in(model: Any) -> list[str]:
    return list(getattr(model.config, FOLLOWED, ()))


def differences(model: Any) -> list[str]:
    """The departures in which vLLM would compute something else than this model."""
    return [name for name, edits in EDITS.items() if any(edits(model))]


def open_departures(model: Any, accepted: Collection[str] = ()) -> list[str]:
    """Those that a reference made from this model would not follow."""
    return [name for name in differences(model) if name not in (*accepted, *recorded_in(model))]


def follow(model: Any, names: Collection[str] = EDITS.keys()) -> None:
    """Changes the model in place, and records that in its config."""
    for name in (name for name in differences(model) if name in names):
        for edit in list(EDITS[name](model)):
            edit()
        setattr(model.config, FOLLOWED, sorted({*recorded_in(model), name}))


def for_vllm(config: Mapping[str, Any]) -> dict[str, Any]:
    """A followed model's config as a checkpoint has it, since vLLM widens the window itself."""
    values = {k: for_vllm(v) if k == "text_config" and v else v for k, v in config.items()}
    if _STORED_WINDOW in values:
        values["sliding_window"] = values.pop(_STORED_WINDOW)
    return values
