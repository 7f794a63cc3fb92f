"""How the calibration text becomes samples."""

import json

import pytest
from transformers import AutoConfig, PreTrainedTokenizerFast

from brevitas_vllm import RefusedError
from brevitas_vllm.quantization.solving.samples import read_calibration
from brevitas_vllm.utils.corpus import Corpus


@pytest.fixture
def read(source, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    config = AutoConfig.from_pretrained(source)
    tokenizer.chat_template = "{% for m in messages %}w7 {{ m.content }} w8\n\n{% endfor %}"
    config.max_position_embeddings = 600

    def run(records, tokens=None):
        (file := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
        return read_calibration(Corpus(str(file)), tokenizer, config, tokens)

    return run


def chat(*turns):
    return {"messages": [{"role": "user", "content": turn} for turn in turns]}


def test_a_conversation_is_one_sample_and_other_text_is_cut_into_windows(read):
    records = [chat("w10", "w11"), {"text": "w30 " * 300}, chat("w12 " * 700), "w30 " * 300]
    assert sorted(read(records).samples) == [
        [7, 10, 8, 7, 11, 8],
        [7] + [12] * 599,
        [30] * 88,
        [30] * 512,
    ]


def test_a_few_tokens_come_from_all_over_the_text(read):
    records = [chat(f"w{number} " * 98) for number in range(30, 130)]
    taken = read(records, 1050)
    numbers = [sample[1] for sample in taken.samples]
    assert (taken.tokens, len(set(numbers))) == (1050, 11)
    assert min(numbers) < 60 < 100 < max(numbers)
    assert taken.sha256 == read(records, 1050).sha256 != read(records[1:], 1050).sha256


@pytest.mark.parametrize(
    ("words", "tokens", "cause"), [(511, None, "has 511 tokens"), (600, 100, "and not 100")]
)
def test_too_few_tokens_are_refused(read, words, tokens, cause):
    with pytest.raises(RefusedError, match=cause):
        read(["w5 " * words], tokens)
