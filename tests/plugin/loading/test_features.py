"""vLLM's load formats, pooling and structured output, with Brevitas checkpoints."""

import json
import shutil
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from brevitas_vllm import RefusedError
from brevitas_vllm.checkpoint.headers import INVENTORY
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.damage import tensors_of
from tests.support.scripts import (
    PROMPT,
    Exported,
    answer,
    call,
    exported_model,
    failures_after,
    reload,
    run_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STREAMED = {"load_format": "runai_streamer"}
HEAD = {"lm_head": SCHEMES["w8a16"]}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Only its weights are quantized, the head's too, so its final values can be compared."""
    folder, rows = tmp_path_factory.mktemp("small"), [SCHEMES["w4a16"]]
    return exported_model(folder, "mistral", rows, dtype=torch.float32, more=HEAD)


def test_a_streamed_checkpoint_passes_lockstep(engines, small):
    assert failures_after(engines, small, engine_args=STREAMED) == []
    assert "Runai Model Streamer" in engines.log


@pytest.mark.full
@pytest.mark.parametrize(
    "arguments",
    [STREAMED, {"model_loader_extra_config": {"enable_multithread_load": True}}]
    + [{"safetensors_load_strategy": strategy} for strategy in ("eager", "prefetch")],
    ids=["streamed", "threads", "eager", "prefetch"],
)
def test_each_way_of_reading_loads_and_reloads(engines, model, exported, arguments):
    served = Exported(model, exported)
    # The sleep discards the weights, so that a reload which did nothing would fail.
    steps = answer, call("sleep", 2), call("wake_up"), reload()
    assert failures_after(engines, served, *steps, engine_args=arguments, tp=2) == []


@pytest.mark.full(but=["missing"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), r"model\.norm\.weight"),
        (lambda tensors: tensors["model.norm.weight"][3].fill_(torch.nan), "values that are not"),
    ],
    ids=["missing", "nan"],
)
def test_a_streamed_checkpoint_is_checked(engines, small, tmp_path, change, message):
    folder = shutil.copytree(small.folder, tmp_path / "copy")
    (folder / INVENTORY).unlink()
    with tensors_of(folder / "model.safetensors") as tensors:
        change(tensors)
    with pytest.raises(RefusedError, match=message):
        run_steps(engines, folder, **STREAMED)


@pytest.mark.full(but=["sharded_state"])
@pytest.mark.parametrize("load_format", ["sharded_state", "runai_streamer_sharded"])
def test_a_format_that_fills_parameters_is_refused(engines, small, load_format):
    with pytest.raises(RefusedError, match=f"'{load_format}' fills vLLM's parameters"):
        run_steps(engines, small.folder, load_format=load_format)


@pytest.mark.full
def test_a_checkpoint_in_object_storage_is_refused(engines, small, tmp_path):
    """Simulated: the engine is given the folder that vLLM would fill from the store."""
    folder = tmp_path / "model_streamer/0123abcd"
    shutil.copytree(small.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(RefusedError, match="vLLM copies no tensors from object storage"):
        run_steps(engines, folder, **STREAMED)


def _save_embedding(file, llm):
    torch.save(torch.tensor(llm.embed(PROMPT, use_tqdm=False)[0].outputs.embedding), file)


@pytest.mark.full(but=["mistral-1"])
@pytest.mark.parametrize(("name", "tp"), [("mistral", 1), ("llama", 2)])
def test_a_pooling_model_gives_the_embedding_of_brevitas(
    engines, small, source, tmp_path, name, tp
):
    if name != "mistral":
        rows = [SCHEMES["w4a16"]]
        small = exported_model(tmp_path / name, name, rows, dtype=torch.float32, more=HEAD)
    save = partial(_save_embedding, tmp_path / "embedding")
    options = {"runner": "pooling", "convert": "embed"}
    options |= {"tokenizer": str(source), "skip_tokenizer_init": False}
    run_steps(engines, small.folder, save, tp=tp, dtype="float32", **options)
    with torch.no_grad():
        inputs = Request(PROMPT["prompt_token_ids"]).model_inputs()
        last = small.model.model(**inputs).last_hidden_state[0, -1]
    # This is float32's rounding, for a vector of length 1. One wrong code would be far more.
    expected = last / last.norm()
    torch.testing.assert_close(torch.load(tmp_path / "embedding"), expected, rtol=0, atol=2e-6)


def _save_structured_answer(file, llm):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[a-m]{8}")
    file.write_text(json.dumps(list(answer(llm, structured_outputs=grammar).token_ids)))


def test_structured_output_takes_the_allowed_token_that_brevitas_prefers(engines, small, tmp_path):
    folder = shutil.copytree(small.folder, tmp_path / "copy")
    words = [f"<{index}>" for index in range(357)] + list("abcdefghijklm")
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<2>").save_pretrained(folder)
    save = partial(_save_structured_answer, tmp_path / "answer")
    run_steps(engines, folder, save, dtype="float32", skip_tokenizer_init=False)
    prompt, found = PROMPT["prompt_token_ids"], json.loads((tmp_path / "answer").read_text())
    with torch.no_grad():
        logits = small.model(torch.tensor([prompt + found])).logits[0, len(prompt) - 1 : -1]
    assert found == (357 + logits[:, 357:].argmax(1)).tolist()
    assert found != logits.argmax(1).tolist()
