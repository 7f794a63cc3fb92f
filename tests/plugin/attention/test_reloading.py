"""A reload replaces the scales of attention's quantizers too."""

import pytest
import torch

from brevitas_vllm import export
from tests.support.scripts import (
    Exported,
    answer,
    call,
    failures_after,
    in_place,
    refused,
    reload,
    with_attention,
)

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.full]


def two_models(folder, row, dtype):
    for seed in 0, 1:
        export(model := with_attention("mistral", row, dtype, seed=seed), folder / str(seed))
        yield Exported(model, folder / str(seed))


@pytest.mark.parametrize("row", ["qkv-rotated", "qkvs-fp8"])
def test_attention_gets_the_new_scales(engines, tmp_path, row):
    old, new = two_models(tmp_path, row, torch.bfloat16)
    steps = answer, call("sleep", 2), call("wake_up"), in_place(reload(new.folder))
    assert failures_after(engines, old, *steps, expected=new) == []


def test_the_scales_of_an_fp8_cache_must_stay(engines, tmp_path):
    old, new = two_models(tmp_path, "kv-fp8", torch.bfloat16)
    step = refused(reload(new.folder), "key: the new checkpoint has another scale here")
    assert failures_after(engines, old, step) == []


def test_the_scales_may_change_with_a_wide_cache(engines, tmp_path):
    old, new = two_models(tmp_path, "kv-fp8", torch.bfloat16)
    options = {"expected": new, "engine_args": {"kv_cache_dtype": "bfloat16"}}
    assert failures_after(engines, old, reload(new.folder), **options) == []
