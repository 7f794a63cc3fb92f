"""Finds the layers that `export` or vLLM would refuse if a preset quantized them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from ..checkpoint.rebuild import LayerRef
from ..errors import WeightReadError
from ..lockstep.recordings.requests import random_requests
from ..lockstep.references.reference import Reference, no_layer
from ..lockstep.references.runner import ReferenceRunner
from ..models.architectures import architecture_of, head_of
from ..models.names import expert_of

_WEIGHT_READ = "the model reads its weight directly, which would bypass a quantizer"
_CALLED_TWICE = "the model calls it more than once for a token"
_NOT_BY_TOKEN = "its input does not have one row for each token"


def _by_running(model: Any, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Runs the model as `export` does, but with zeros for each linear layer, so it reads none."""
    head = head_of(model)
    heads = [path for path, module in model.named_modules() if module is head]
    refs, floats = {path: LayerRef(path) for path in (*names, *heads)}, set(heads)
    architecture = architecture_of(model.config.model_type)
    reference = Reference("", model, architecture, {}, refs, no_layer, floats)
    runner, request = ReferenceRunner(reference, refs), random_requests(model.config)[1]
    calls: list[tuple[str, int]] = []

    def zeros(name: str, x: Tensor) -> Tensor:
        calls.append((name, len(x)))
        return x.new_zeros(len(x), len(model.get_submodule(name).weight))

    while True:
        calls.clear()
        try:
            runner.logits(request.model_inputs(), zeros)
            break
        except WeightReadError as error:
            floats.add(error.layer)
            yield error.layer, _WEIGHT_READ
    counts = Counter(name for name, _ in calls)
    for name, rows in (call for call in calls if call[0] not in floats):
        if counts[name] > 1:
            yield name, _CALLED_TWICE
        elif rows != len(request.tokens) and expert_of(name) is None:
            yield name, _NOT_BY_TOKEN


def _by_type(model: Any, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    for pattern, why in architecture_of(model.config.model_type).float_layers.items():
        yield from ((name, why) for name in names if fnmatchcase(name, pattern))


def unservable_layers(model: Any, names: Sequence[str]) -> dict[str, str]:
    """Why each of those linear layers must stay in float. The model is prepared, and in float."""
    found = dict(_by_type(model, names))
    found |= _by_running(model, [name for name in names if name not in found])
    return {name: found[name] for name in names if name in found}
