"""llama.cpp as a peer for whole engines, where its programs are on the PATH.

It is not exact: it quantizes the head and the activations in ways of its own.
"""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import numpy as np

from .models import MODELS, POSITIONS, PROMPTS

# The bytes of 32 codes, which follow their scale in float16, and the codes' standard deviation.
FORMATS = {"Q8_0": (32, 74), "Q4_0": (16, 4.6)}
_BENCH, _BATCHED_BENCH = "llama-bench", "llama-batched-bench"
# A round has this many steps. A batch takes long enough with fewer.
_STEPS, _BATCHED_STEPS = 4, 2


def is_installed() -> bool:
    return all((which(_BENCH), which(_BATCHED_BENCH), find_spec("gguf")))


def tensor_shapes(shape: dict) -> dict[str, tuple[int, ...]]:
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    keys = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    block = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    block |= {"attn_q": (hidden, hidden), "attn_output": (hidden, hidden)}
    block |= {"attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if experts := shape.get("num_local_experts"):
        mlp = {f"{name}_exps": (experts, *size) for name, size in mlp.items()}
        mlp["ffn_gate_inp"] = experts, hidden
    found = {"token_embd": (shape["vocab_size"], hidden), "output_norm": (hidden,)}
    for index in range(shape["num_hidden_layers"]):
        found |= {f"blk.{index}.{name}": size for name, size in (block | mlp).items()}
    return found


def _random_blocks(shape: tuple[int, ...], name: str) -> np.ndarray:
    (size, deviation), (*rows, columns) = FORMATS[name], shape
    blocks = np.random.default_rng(0).integers(
        256, size=(*rows, columns // 32, 2 + size), dtype="u1"
    )
    blocks[..., :2] = np.array([1 / deviation / columns**0.5], np.float16).view(np.uint8)
    return blocks.reshape(*rows, -1)


def write_gguf(file: Path, model: str, format_name: str) -> None:
    """Random weights, the head's too, and no tokenizer. llama.cpp's `llama` also takes experts."""
    import gguf

    shape, writer = MODELS[model], gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(POSITIONS)
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    if "num_local_experts" in shape:
        writer.add_expert_count(shape["num_local_experts"])
        writer.add_expert_used_count(shape["num_experts_per_tok"])
    for name, size in tensor_shapes(shape).items():
        # llama.cpp keeps norms and routers in float32.
        if name.endswith(("norm", "gate_inp")):
            values = np.random.default_rng(0).uniform(-1, 1, size).astype(np.float32)
            writer.add_tensor(f"{name}.weight", values)
        else:
            kind = gguf.GGMLQuantizationType[format_name]
            writer.add_tensor(f"{name}.weight", _random_blocks(size, format_name), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _results(program: str, file: Path, threads: int, *arguments: object) -> list[dict]:
    command = map(str, (program, "-m", file, "-t", threads, "-ngl", 0, *arguments))
    done = subprocess.run(list(command), capture_output=True, text=True)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not results:
        raise RuntimeError(f"{program} gave no result:\n{done.stderr[-2000:]}")
    return results


def _seconds(file: Path, threads: int, rounds: int, *test: object) -> list[float]:
    (result,) = _results(_BENCH, file, threads, "-o", "jsonl", "-r", rounds, *test)
    return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]


def prefill_seconds(file: Path, model: str, threads: int, rounds: int) -> list[float]:
    return _seconds(file, threads, rounds, "-p", PROMPTS[model], "-n", 0)


def decode_seconds(file: Path, model: str, requests: int, threads: int, rounds: int) -> list[float]:
    """For each round, the time of a step after a prompt that all requests share."""
    if requests == 1:
        test = "-p", 0, "-n", _STEPS, "-d", PROMPTS[model]
        return [seconds / _STEPS for seconds in _seconds(file, threads, rounds, *test)]
    # `llama-bench` has only one request. These options give the other program its attention.
    options = "--output-format", "jsonl", "-tb", threads, "-fa", "off", "-kvu", "-c", POSITIONS
    batches = ",".join([str(requests)] * (1 + rounds))
    test = "-pps", "-npp", PROMPTS[model], "-ntg", _BATCHED_STEPS, "-npl", batches
    results = _results(_BATCHED_BENCH, file, threads, *options, *test)
    # The first round warms up, as `llama-bench` does by itself.
    return [result["t_tg"] / _BATCHED_STEPS for result in results[1:]]
