"""A preset keeps in float what could not be served quantized, and says why."""

import pytest
import torch

from brevitas_vllm import RefusedError, prepare, quantize
from brevitas_vllm.quantization.kept import kept_by_a_preset
from brevitas_vllm_fixtures.models import tiny_model
from sweep.tiny import tiny_config
from sweep.weights import seeded_model

MLP = "model.layers.0.mlp"
# Each of these takes the place of a block's MLP.
USES = {
    "reads its weight": lambda mlp, x: mlp.down_proj(mlp.up_proj(x).to(mlp.up_proj.weight.dtype)),
    "more than once": lambda mlp, x: mlp.down_proj(mlp.up_proj(x) * mlp.up_proj(x)),
    "one row for each": lambda mlp, x: mlp.down_proj(mlp.gate_proj(x) * mlp.up_proj(x[:, :1])),
}


def with_forward(forward):
    model = prepare(tiny_model("llama", torch.float32, 1))
    mlp = model.get_submodule(MLP)
    mlp.__class__ = type("OwnMLP", (type(mlp),), {"forward": forward})
    return model


@pytest.mark.parametrize("why", USES)
def test_running_the_model_finds_what_export_would_refuse(why, capsys):
    assert kept_by_a_preset(with_forward(USES[why])) == [f"{MLP}.up_proj"]
    assert why in capsys.readouterr().err


def test_asking_whether_a_layer_has_a_weight_is_no_read(capsys):
    model = with_forward(lambda mlp, x: x * hasattr(mlp.up_proj, "weight"))
    assert kept_by_a_preset(model, ["*.o_proj"]) == ["model.layers.0.self_attn.o_proj"]
    assert capsys.readouterr().err == ""


def test_a_model_of_which_nothing_is_left_is_refused():
    with pytest.raises(RefusedError, match=r"No linear layer .* more than once for a token"):
        kept_by_a_preset(prepare(seeded_model(tiny_config("hrm_text"))))


@pytest.mark.full(but=["deepseek_v32*"])
@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((name, ".indexer.w") for name in ("deepseek_v32", "glm_moe_dsa", "hy_v4")),
        ("dots3_note_text", ".indexer.w"),
        ("zamba2", ".shared_transformer."),
        ("zaya", ".qkv_proj."),
    ],
    ids=lambda value: value.strip("."),
)
def test_a_preset_ends_with_a_checkpoint(tmp_path, capsys, name, part):
    seeded_model(tiny_config(name)).save_pretrained(tmp_path / "float")
    kept = quantize(tmp_path / "float", tmp_path / "out", scheme="w8a16").recipe.kept_in_float
    assert kept
    assert all(part in layer for layer in kept)
    assert "Leaving each of these in float, since" in capsys.readouterr().err
