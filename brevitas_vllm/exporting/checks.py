"""Applies the table of refusals to a transformers model, for both `export` and `convert`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.functional import silu

from ..checkpoint.schema import Layer
from ..models.architectures import architecture_of
from ..models.names import expands_latents, expert_of
from ..models.preparation import router_names
from ..refusals import REFUSALS, ExpertFacts, check_layer


def _activation(expert: Any) -> str:
    """Judged by its values, since transformers has several classes for SiLU."""
    function, samples = getattr(expert, "act_fn", silu), torch.linspace(-8, 8, 33)
    return "silu" if torch.allclose(function(samples), silu(samples)) else type(function).__name__


class LayerChecker:
    def __init__(self, model: Any) -> None:
        self._model, self._routers = model, router_names(model)

    def check(self, layer: Layer, path: str) -> None:
        """`path` is that of the layer's module in the model."""
        expert = None
        if expert_of(layer.name) is not None:
            owner = self._model.get_submodule(path.rpartition(".")[0])
            expert = ExpertFacts(_activation(owner), has_bias=layer.bias == "model")
        check_layer(layer.facts(in_router=f"{path}.".startswith(self._routers), expert=expert))


def check_tying(model_type: str, head: str, tied: bool) -> None:
    if architecture_of(model_type).only_tied and not tied:
        raise REFUSALS["untied-head"].error(head, model_type=model_type)


def serving_caveats(model_type: str, layers: Iterable[Layer]) -> Iterator[str]:
    """What the user must know before serving a checkpoint with these layers."""
    if caveat := architecture_of(model_type).caveat:
        yield caveat
    # This is only a warning, because the user can turn MLA off.
    mla = REFUSALS["mla"]
    assert mla.applies
    absorbed = (x.facts(absorbed_by_mla=True) for x in layers if expands_latents(x.name))
    if refused := next(filter(mla.applies, absorbed), None):
        yield mla.message(refused.name, layer=refused)
