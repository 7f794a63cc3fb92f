"""Has llm-compressor's GPTQ quantize a model to 4.31 bits. It runs in that tool's environment.

Usage: python -m benchmarks.peer_gptq MODEL SAMPLES.json DIR
"""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from brevitas_vllm.numerics.widening import WideningLinears


def main(name: str, samples_file: str, folder: str) -> None:
    samples = json.loads(Path(samples_file).read_text(encoding="utf-8"))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # 4 bits for a code, and for each 64 of them, 16 for a scale and 4 for a zero-point.
    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = 64
    head = next(k for k, x in model.named_modules() if x is model.get_output_embeddings())
    masks = [[1] * len(sample) for sample in samples]
    # Our solver multiplies in float32 where a CPU only emulates 16 bits, so the peer does too.
    with WideningLinears():
        oneshot(
            model=model,
            processor=tokenizer,
            recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=[head]),
            dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": masks}),
            num_calibration_samples=len(samples),
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
