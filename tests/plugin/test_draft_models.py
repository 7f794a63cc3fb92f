"""Speculation with a draft model. vLLM loads the draft, and the reference platform runs it."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.quantization.attention import with_functional_quantizers
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import EMBEDDINGS, SCHEMES
from tests.support.scripts import (
    PROMPT,
    Exported,
    WithScript,
    answer,
    exported_model,
    lockstep_after,
    run_steps,
    with_attention,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
VOCABULARY = {"lm_head": SCHEMES["w8a16"], "model.embed_tokens": EMBEDDINGS["embedding-int8"]}
DRAFTS = 3


def brevitas(folder, scheme, seed, name="mixtral"):
    """The plugin must build a mixtral's embedding again, since vLLM does not ask it."""
    return exported_model(folder, name, [SCHEMES[scheme]], seed, torch.float32, VOCABULARY)


def floats(folder, seed, name="mixtral"):
    model = tiny_model(name, torch.float32, 1, seed)
    model.save_pretrained(folder)
    return Exported(model, folder)


def attention(folder, row, seed):
    export(model := with_attention("llama", row, seed=seed), folder)
    return Exported(model, folder)


TARGETS = {
    "brevitas": partial(brevitas, scheme="w8a8"),
    "float": floats,
    "attention": partial(attention, row="qkv-int8"),
}
DRAFT_MODELS = TARGETS | {
    "brevitas": partial(brevitas, scheme="w4a16"),
    "attention": partial(attention, row="kv-int4"),
    # vLLM cannot run a draft with experts for a target without any.
    "dense": partial(floats, name="llama"),
    "fp8_cache": partial(attention, row="kv-fp8"),
    "softmax": partial(attention, row="qkvs-int4"),
}


def _next_drafts(worker):
    return worker.model_runner.take_draft_token_ids().draft_token_ids[0]


def _keys_lead_to_their_layers(worker):
    """A compiled graph finds a layer by its key."""
    from brevitas_vllm.plugin.method import served_layers

    by_key = worker.vllm_config.compilation_config.static_forward_context
    layers = *served_layers(worker.get_model()), *served_layers(worker.get_draft_model())
    return {by_key[layer.quant_method._key] is layer for layer in layers}


def _save_drafts(file, has_layers, llm):
    from vllm import SamplingParams

    for found in llm.collective_rpc(_keys_lead_to_their_layers):
        assert found == ({True} if has_layers else set())
    engine = llm.llm_engine
    engine.add_request("first", PROMPT, SamplingParams(temperature=0, detokenize=False))
    sampled = list(engine.step()[0].outputs[0].token_ids)
    file.write_text(json.dumps([sampled, llm.collective_rpc(_next_drafts)[0]]))
    while engine.has_unfinished_requests():
        engine.step()


def speculating(draft, method="draft_model"):
    config = {"method": method, "model": str(draft), "num_speculative_tokens": DRAFTS}
    return {"speculative_config": config}


@pytest.mark.full(but=["brevitas-brevitas-1"])
@pytest.mark.parametrize(
    ("target", "draft", "tp"),
    [
        ("brevitas", "brevitas", 1),
        ("brevitas", "brevitas", 2),
        ("brevitas", "float", 1),
        ("float", "brevitas", 1),
        ("attention", "attention", 2),
        ("attention", "dense", 1),
        ("float", "fp8_cache", 1),
        ("attention", "softmax", 1),
    ],
)
def test_the_target_passes_lockstep_and_the_drafts_are_the_draft_models_own(
    engines, tmp_path, target, draft, tp
):
    first, second = tmp_path / "target", tmp_path / "draft"
    has_layers = "brevitas" in (target, draft)
    TARGETS[target](first, seed=0)
    draft = DRAFT_MODELS[draft](second, seed=1)
    script = WithScript(engines, [partial(_save_drafts, tmp_path / "drafts", has_layers)])
    setup = Setup(first, tp, engine_args=speculating(second))
    outcome = run_lockstep(script, default_reference(open_checkpoint(first)), setup)
    assert outcome.findings
    assert [each for each in outcome.findings if not each.ok] == []
    steps = outcome.runs["short"].recordings[0].steps
    assert any(each.drafts for step in steps for each in step.scheduled)
    sampled, drafts = json.loads((tmp_path / "drafts").read_text())
    with torch.no_grad(), with_functional_quantizers(draft.model):
        logits = draft.model(torch.tensor([PROMPT["prompt_token_ids"] + sampled + drafts])).logits
    assert drafts == logits[0, -DRAFTS - 1 : -1].argmax(1).tolist()


def _shares_the_vocabulary(worker):
    draft, target = worker.get_draft_model(), worker.get_model()
    shared = draft.lm_head is target.lm_head, draft.model.embed_tokens is target.model.embed_tokens
    return all(shared) and hasattr(draft.lm_head, "brevitas")


def _check_sharing(llm):
    assert all(llm.collective_rpc(_shares_the_vocabulary))


@pytest.mark.full
def test_a_float_eagle_head_shares_a_quantized_embedding_and_head(engines, tmp_path):
    target = brevitas(tmp_path / "target", "w8a8", 0, "mistral")
    eagle = tiny_model("llama", torch.float32, 1, 1)
    eagle.config.architectures = ["LlamaForCausalLM"]
    eagle.config.save_pretrained(tmp_path / "eagle")
    tensors = {f"layers.{name}": x for name, x in eagle.model.layers.state_dict().items()}
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = torch.eye(192).repeat(1, 2)
    save_file(tensors, tmp_path / "eagle/model.safetensors")
    arguments = speculating(tmp_path / "eagle", "eagle")
    outcome = lockstep_after(engines, target, answer, _check_sharing, engine_args=arguments)
    assert [each for each in outcome.findings if not each.ok] == []
    steps = outcome.runs["short"].recordings[0].steps
    assert any(each.drafts for step in steps for each in step.scheduled)


@pytest.mark.full
def test_mtp_layers_from_a_brevitas_checkpoint_are_refused(engines, tmp_path):
    """transformers drops a model's MTP layers as it loads it, but its config still counts them."""
    exported_model(tmp_path, "deepseek_v3", [SCHEMES["w8a16"]] * 2, num_nextn_predict_layers=1)
    config = {"method": "mtp", "num_speculative_tokens": 1}
    with pytest.raises(RefusedError, match="'mtp' needs layers that a Brevitas checkpoint does"):
        run_steps(engines, tmp_path, speculative_config=config)
