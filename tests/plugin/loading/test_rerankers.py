"""A reranker whose classifier vLLM makes from two rows of the head."""

from functools import partial

import pytest
import torch

from brevitas_vllm import RefusedError
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.scripts import PROMPT, exported_model, run_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["w7", "w9"],
    "is_original_qwen3_reranker": True,
}


def _save_score(file, llm):
    torch.save(llm.classify(PROMPT, use_tqdm=False)[0].outputs.probs, file)


def rerank(engines, source, folder, head):
    rows, more = [SCHEMES["w4a16"]], {"lm_head": head} if head else None
    shape = {"tie_word_embeddings": False}
    model = exported_model(folder / "out", "qwen3", rows, 0, torch.float32, more, **shape).model
    options = {"runner": "pooling", "hf_overrides": RERANKER, "dtype": "float32"}
    options |= {"tokenizer": str(source), "skip_tokenizer_init": False}
    run_steps(engines, folder / "out", partial(_save_score, folder / "score"), **options)
    return model, torch.load(folder / "score")


@pytest.mark.full
def test_with_a_float_head_it_gives_the_score_of_brevitas(engines, source, tmp_path):
    model, score = rerank(engines, source, tmp_path, None)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT["prompt_token_ids"]])).logits[0, -1]
    assert score == pytest.approx([float((logits[9] - logits[7]).sigmoid())], abs=1e-5)


def test_a_quantized_head_is_refused_by_name(engines, source, tmp_path):
    with pytest.raises(RefusedError, match=r"lm_head: it is quantized.*classifier_from_token"):
        rerank(engines, source, tmp_path, SCHEMES["w4a16"])
