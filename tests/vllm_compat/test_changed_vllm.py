"""A copy of vLLM with some names changed breaks their contracts and features, and no others."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.reports.schema import load
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support import ROOT
from tests.support.scripts import (
    exported_model,
    failures_after,
    refused,
    reload,
    run_steps,
    with_attention,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# By contract: the files in which its name changes, and the feature that it affects.
RENAMED = {
    "SharedExperts._stream": ("**/shared_experts.py", "shared experts"),
    "ForwardContext.is_padding": ("forward_context.py", "dynamic per-tensor scales"),
    "MoERunner.reduce_commutative": ("**/*.py", "verifying experts"),
    "_encode_layer_name": ("**/*.py", "serving a Brevitas checkpoint"),
    "_k_scale_float": ("**/*.py", "the FP8 KV cache"),
    "max_layer_reload_bytes": ("**/*.py", "reloading weights"),
    "LoRAModelManager._create_lora_modules": ("**/*.py", "LoRA"),
    "ReferenceMLA.forward_mqa": ("**/*.py", "MLA on the reference platform"),
    "QwenGatedDeltaNetAttention._forward_core": ("**/*.py", "recurrent layers"),
    "vllm.lora.layers.FusedMoEWithLoRA": ("**/*.py", "LoRA"),
}
# Without these, the engines here could run no step.
ONLY_FOR_CONTRACTS = {"ForwardContext.is_padding", "_encode_layer_name"}


def renamed_copy(folder, labels):
    installed = Path(str(distribution("vllm").locate_file("vllm")))
    copy = shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    for label in labels:
        name = label.rpartition(".")[2]
        files = [
            file for file in copy.glob(RENAMED[label][0]) if name.encode() in file.read_bytes()
        ]
        assert files
        for file in files:
            text = re.sub(rf"\b{name}\b", f"{name}_2", file.read_text(encoding="utf-8"))
            # Writing through the link would change the installed vLLM.
            file.unlink()
            file.write_text(text, encoding="utf-8")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def broken_contracts(folder, labels):
    command = [Path(sys.executable).with_name("brevitas-vllm"), "conformance", "-k", "contract"]
    environment = os.environ | renamed_copy(folder, labels)
    assert subprocess.run([*command, f"--report={folder}"], env=environment).returncode == 1
    return load(folder).having("failed")


@pytest.mark.full
def test_the_renamed_names_fail_their_contracts_and_no_others(tmp_path):
    failed = broken_contracts(tmp_path, RENAMED)
    assert failed.keys() == {f"test_contract[{label}]" for label in RENAMED}
    for label, (_, feature) in RENAMED.items():
        assert f"This affects {feature}" in failed[f"test_contract[{label}]"].message


@pytest.mark.full
@pytest.mark.parametrize("label", RENAMED)
def test_one_renamed_name_fails_one_contract(tmp_path, label):
    assert list(broken_contracts(tmp_path, [label])) == [f"test_contract[{label}]"]


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    environment = renamed_copy(tmp_path_factory.mktemp("vllm"), RENAMED.keys() - ONLY_FOR_CONTRACTS)
    with Engines(600, environment) as engines:
        yield engines


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return exported_model(tmp_path_factory.mktemp("llama"), "llama", [SCHEMES["w8a8"]])


def test_a_broken_feature_is_refused_by_name_and_the_engine_serves_on(changed, llama):
    step = refused(reload(), "needs for reloading weights .*max_layer_reload_bytes is gone")
    assert failures_after(changed, llama, step) == []


def test_a_broken_feature_that_is_asked_for_at_the_start_is_refused_then(changed, llama):
    with pytest.raises(RefusedError, match=r"needs for LoRA \(.*_create_lora_modules is gone"):
        run_steps(changed, llama.folder, enable_lora=True)


def test_without_the_scales_of_its_fp8_cache_attention_keeps_a_wide_one(changed, tmp_path):
    export(with_attention("llama", "kv-fp8", torch.bfloat16, blocks=1), tmp_path)
    run_steps(changed, tmp_path)
    assert re.search("the KV cache stays 16 bits wide: .*_k_scale_float is gone", changed.log)
