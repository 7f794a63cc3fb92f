"""Applies the table of refusals to a transformers model, for both `export` and `convert`."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..checkpoint.schema import Layer
from ..departures import DEPARTURES
from ..models.architectures import architecture_of
from ..models.departures import differences
from ..models.experts import router_names
from ..models.names import expands_latents, expert_of
from ..refusals import REFUSALS, check_layer


class LayerChecker:
    def __init__(self, model: Any) -> None:
        self._routers = router_names(model)

    def check(self, layer: Layer, path: str) -> None:
        """`path` is that of the layer's module in the model."""
        in_router, in_expert = f"{path}.".startswith(self._routers), expert_of(path) is not None
        check_layer(layer.facts(in_router=in_router, in_expert=in_expert))


def check_prepared(model: Any) -> None:
    if names := differences(model):
        raise REFUSALS["not-prepared"].error(
            model.config.model_type, what=DEPARTURES[names[0]].what
        )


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
