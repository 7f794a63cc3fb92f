"""Everything that Brevitas offers is either served or refused by name."""

from importlib.resources import files

import pytest
import torch
from brevitas.export.inference.manager import InferenceManager
from brevitas.inject.enum import FloatToIntImplType

from brevitas_vllm import RefusedError, export
from brevitas_vllm.refusals import REFUSALS
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.recipes import RECIPES
from brevitas_vllm_fixtures.refusals import REFUSED_MODELS
from brevitas_vllm_fixtures.schemes import FEATURES, INPUT_QUANTIZERS, WEIGHT_QUANTIZERS

from .cases import HANDLERS


def test_a_new_release_of_brevitas_adds_nothing_unknown():
    """The quantizer maps are read at run time, so a new entry is also run on an engine."""
    assert {handler.__name__ for handler in InferenceManager.handlers} == set(HANDLERS.values())
    assert (len(WEIGHT_QUANTIZERS), len(INPUT_QUANTIZERS)) == (38, 26)

    roundings = {name.removeprefix("round-") for name in FEATURES if name.startswith("round-")}
    known = {"round", "learned_round", "stochastic_round", *roundings}
    assert {kind.name.lower() for kind in FloatToIntImplType} == known

    papers = [
        paper for paper in (files("brevitas_examples") / "papers").iterdir() if paper.is_dir()
    ]
    published = {
        f"{paper.name}/{file.name.rpartition('.')[0]}"
        for paper in papers
        for file in paper.iterdir()
        if file.name.endswith((".yml", ".yaml"))
    }
    assert published == set(RECIPES)


@pytest.mark.parametrize("name", REFUSED_MODELS)
def test_refusal(name, tmp_path):
    model = tiny_model("llama", torch.float32, blocks=1)
    example = REFUSED_MODELS[name]
    model = example.change(model) or model
    with pytest.raises(RefusedError, match=example.message) as refused:
        export(model, tmp_path / "out")
    assert refused.value.key == example.refusal
    assert REFUSALS[example.refusal].way_out in str(refused.value)
    assert list(tmp_path.iterdir()) == []
