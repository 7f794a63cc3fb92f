"""The cases that a GPU would run, and their models."""

import shutil
import warnings
from dataclasses import replace
from fnmatch import fnmatchcase

from brevitas_vllm import export
from brevitas_vllm_conformance.cases import CONTROL, GPU_CASES, METHODS, Case, cases_for
from brevitas_vllm_conformance.engine_cache import save_float_model
from brevitas_vllm_fixtures.case_models import build
from brevitas_vllm_fixtures.methods import CHECKPOINTS
from brevitas_vllm_fixtures.models import DTYPES, tiny_model, tiny_processor


def _heads(queries, keys, size):
    """On a GPU, `tiny_model` doubles these two sizes."""
    counts = {"num_attention_heads": queries, "num_key_value_heads": keys}
    return counts | {"head_dim": size // 2, "hidden_size": 4 * queries}


# The suite's models have 12 heads of 32. vLLM chooses its back ends by both numbers.
REAL_HEADS = {
    "llama-3-8b": ("attention", "llama", _heads(32, 8, 128)),
    "qwen2.5-7b": ("attention", "qwen2", _heads(28, 4, 128)),
    "gemma-3-12b": ("attention", "gemma3_text", _heads(16, 8, 256)),
    "phi-3-mini": ("attention", "phi3", _heads(32, 32, 96)),
    "gpt-oss-20b": ("types", "gpt_oss", _heads(64, 8, 64)),
    "qwen3-30b-a3b": ("types", "qwen3_moe", _heads(32, 4, 128)),
    "deepseek-v3": (
        "types",
        "deepseek_v3",
        {"num_attention_heads": 128, "num_key_value_heads": 128, "hidden_size": 128}
        # Each token goes to all eight experts, so that calibration reaches them.
        | {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1},
    ),
}


def gpu_cases(*, full):
    """By name, each case and what it changes in its model's shape."""
    cases = [*cases_for(full=full), *GPU_CASES]
    # A control is compiled where its case is, so that the two get the same config.
    cases += [replace(x.control, compiled=x.compiled) for x in cases if x.table != METHODS]
    # On a GPU, the suite skips the CPU's kernels, and LoRA in float32.
    cases = [x for x in cases if x.kernels != "cpu" and not (x.lora and x.dtype == "fp32")]
    found = {str(case): (case, {}) for case in cases}
    for name, (table, architecture, shape) in REAL_HEADS.items():
        found[f"heads-{name}"] = Case(table, architecture, "bf16", 2, compiled=True), shape
    return found


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def model_folder(root, case, shape):
    """The model is written there, unless an earlier call has done so."""
    if case.table == METHODS:
        return CHECKPOINTS / case.architecture
    folder = root / "_".join(map(str, (case.model, *shape.values())))
    if not folder.exists():
        shape, staged = case.shape("cuda") | shape, root / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        if case.table == CONTROL:
            save_float_model(tiny_model(case.architecture, DTYPES[case.dtype], **shape), staged)
        else:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                model = build(case.table, case.architecture, case.dtype, **shape).model
                export(model, staged, tiny_processor(model))
        staged.rename(folder)
    return folder
