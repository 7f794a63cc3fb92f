import copy
import subprocess
import sys

import pytest
import torch
from accelerate.hooks import attach_align_device_hook
from brevitas.export.inference import quant_inference_mode
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.writer import write_weights
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm_fixtures.building import apply_row, quantized_model
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES

UP = "model.layers.0.mlp.up_proj"


def one_block(scheme="w8a8", dtype=torch.float32, architecture="llama"):
    return quantized_model(architecture, dtype, [(SCHEMES | FEATURES)[scheme]])


def untouched(scheme):
    """Quantized but never run, so that a forward pass would still change it."""
    model = tiny_model("llama", torch.float32, 1)
    for name in linear_names(model):
        model.set_submodule(name, apply_row(model.get_submodule(name), SCHEMES[scheme]))
    return model


def state(model):
    tensors = [t.tolist() for t in (*model.parameters(), *model.buffers())]
    flags = [
        (
            name,
            type(m),
            len(m._forward_hooks),
            {k: v for k, v in vars(m).items() if type(v) in (bool, int)},
        )
        for name, m in model.named_modules()
    ]
    return tensors, flags, model.config.to_dict(), torch.get_rng_state().tolist()


def test_the_model_is_left_as_it_was(tmp_path):
    model = untouched("w4a16").train()
    before = state(model)
    export(model, tmp_path)
    assert state(model) == before


def test_torch_keeps_its_flags(tmp_path):
    matmul = torch.backends.cuda.matmul
    flags = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    for flag in flags:
        setattr(matmul, flag, True)
    export(one_block(), tmp_path)
    assert [getattr(matmul, flag) for flag in flags] == [True, True]


def test_a_fault_of_our_own_is_not_reported_as_the_users(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("a bug")

    monkeypatch.setattr("brevitas_vllm.exporting.live.layers.pack", fail)
    with pytest.raises(ValueError, match=r"^a bug$"):
        export(one_block(), tmp_path)


def test_weights_take_their_true_width(tmp_path):
    export(one_block("w3a6-odd-groups"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors[f"{UP}.weight_packed"].nbytes == 480 * 192 * 3 // 8
    assert tensors[f"{UP}.weight_scale"].shape == (480, 4)
    assert f"{UP}.weight" not in tensors


def test_inference_mode_changes_nothing(tmp_path):
    model = one_block("mxfp4")
    export(model, tmp_path / "outside")
    with torch.no_grad(), quant_inference_mode(model):
        model(torch.tensor([[1, 2]]))
        export(model, tmp_path / "inside")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "inside" / file).read_bytes() == (
            tmp_path / "outside" / file
        ).read_bytes()


def test_a_head_is_stored_only_once_it_is_untied(tmp_path):
    model = one_block(architecture="qwen2")
    export(model, tmp_path / "tied")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    export(model, tmp_path / "untied")
    for name, tied in (("tied", True), ("untied", False)):
        checkpoint = Checkpoint(tmp_path / name)
        assert ("lm_head.weight" not in checkpoint.weights.names()) == tied
        assert rebuilt_reference(checkpoint).model.config.tie_word_embeddings == tied


def test_sharded_weights_read_back(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors = copy.deepcopy(tensors)
    (folder / "model.safetensors").unlink()
    write_weights(tensors.items(), folder, shard_bytes=100_000)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 3
    weights = Checkpoint(folder).weights
    assert sorted(weights.names()) == sorted(tensors)
    assert all(torch.equal(weights.read(name), tensor) for name, tensor in tensors.items())


def input_core(model):
    return model.get_submodule(f"{UP}.input_quant.fused_activation_quant_proxy.tensor_quant")


def hidden_change_to_the_scale(model):
    input_core(model).scaling_impl.register_forward_hook(lambda _, args, scale: scale * 1.01)


def hidden_change_to_the_output(model):
    model.get_submodule(UP).register_forward_hook(lambda _, args, output: output * 1.001)


def nan_weight(model):
    model.get_submodule(UP).weight.data[3, 4] = torch.nan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (hidden_change_to_the_scale, "up_proj: .* does not reproduce Brevitas"),
        (hidden_change_to_the_output, "differs from the live model at .*up_proj"),
        (nan_weight, "up_proj: .* not finite"),
    ],
)
def test_what_cannot_be_served_is_refused_and_leaves_nothing(tmp_path, change, message):
    model = one_block()
    change(model)
    with pytest.raises(RefusedError, match=message):
        export(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda m: setattr(m.layers[0].self_attn, "scaling", 0.2505), "o_proj"),
        (lambda m: setattr(m.norm, "variance_epsilon", 1e-3), "logits"),
        (lambda m: m.rotary_emb.inv_freq[-1:].mul_(1.01), "o_proj"),
        (lambda m: m.rotary_emb.original_inv_freq[-1:].mul_(1.01), "original_inv_freq"),
    ],
)
def test_a_change_too_small_for_bfloat16_to_show_is_refused(tmp_path, change, place):
    model = one_block(dtype=torch.bfloat16)
    change(model.model)
    with pytest.raises(RefusedError, match=f"differs from the live model at .*{place}"):
        export(model, tmp_path)


def of_another_type(model_type, **shape):
    config = AutoConfig.for_model(
        model_type, vocab_size=64, hidden_size=32, num_hidden_layers=1, **shape
    )
    model = AutoModelForCausalLM.from_config(config)
    for name in linear_names(model):
        model.set_submodule(name, apply_row(model.get_submodule(name), SCHEMES["w8a16"]))
    return model


def test_a_model_that_reads_a_weight_itself_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="dt_proj: the model reads this layer's weight"):
        export(of_another_type("mamba"), tmp_path)


def test_eager_attention_and_accelerate_hooks_change_nothing(tmp_path):
    model = one_block()
    export(model, tmp_path / "plain")
    model.set_attn_implementation("eager")
    attach_align_device_hook(model, execution_device="cpu")
    export(model, tmp_path / "hooked")
    files = [tmp_path / name / "model.safetensors" for name in ("plain", "hooked")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_float_model_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="no quantized linear layer"):
        export(tiny_model("llama", torch.float32, 1), tmp_path)


def test_a_float_tensor_that_is_not_finite_is_refused(tmp_path):
    model = one_block()
    model.model.embed_tokens.weight.data[300] = torch.inf
    with pytest.raises(RefusedError, match=r"embed_tokens\.weight has values that are not finite"):
        export(model, tmp_path)


def test_what_stays_in_float_is_announced_once_on_stderr(tmp_path, capsys):
    plain = tiny_model("llama", torch.float32, 1)
    total = plain.num_parameters()
    quantized = sum(p.numel() for name, p in plain.named_parameters() if "_proj.weight" in name)
    assert export(one_block(), tmp_path) is None
    out, err = capsys.readouterr()
    assert err.count(f"{quantized / total:.1%} of the {total:,} parameters are quantized") == 1
    assert f"{plain.lm_head.weight.numel() / total:.1%}  The head" in err
    assert not out


def test_a_scale_that_depends_on_the_batch_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="other tokens in its batch"):
        export(one_block("dynamic-tensor"), tmp_path)


def test_rounded_rotary_frequencies_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="rotary frequencies"):
        export(one_block(dtype=torch.bfloat16).to(torch.bfloat16), tmp_path)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import brevitas_vllm.cli, brevitas_vllm.checkpoint.inspection", "torch"),
        ("from brevitas_vllm import export", "vllm"),
        ("import brevitas_vllm.exporting.convert.convert", "brevitas"),
        ("from brevitas_vllm import verify; import brevitas_vllm.plugin.linear", "brevitas"),
    ],
)
def test_each_side_imports_only_what_it_needs(code, absent):
    check = f"{code}; import sys; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
