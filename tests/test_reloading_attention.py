"""A reload replaces the scales of attention's quantizers too."""

import pytest
import torch

from brevitas_vllm import export

from .scripts import Exported, answer, call, failures_after, in_place, refused, reload
from .test_attention import with_attention

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.breadth]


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
    steps = refused(reload(new.folder), "the FP8 cache's key scale"), reload(old.folder)
    assert failures_after(engines, old, *steps) == []
