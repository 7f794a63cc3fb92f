"""A reload reaches the layers that vLLM's LoRA layers have wrapped."""

import pytest
import torch

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.adapters import save_adapters
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.comparing import with_adapter_folders
from tests.support.scripts import WithScript, in_place, reload, two_models


@pytest.mark.full
@pytest.mark.parametrize("name", ["mixtral", "llama"])
def test_adapters_apply_to_the_reloaded_weights(engines, tmp_path, name):
    old, new = two_models(tmp_path, name, [SCHEMES["w8a8"]], dtype=torch.float32)
    reference = default_reference(open_checkpoint(new.folder))
    adapted = with_adapter_folders(reference, *save_adapters(reference.model, tmp_path))
    script = WithScript(engines, [in_place(reload(new.folder))])
    findings = run_lockstep(script, adapted, Setup(old.folder)).findings
    assert any(each.stage == "adapter" for each in findings)
    assert [each for each in findings if not each.ok] == []
