import os
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from brevitas_vllm import export
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.utils.garbage import collect_less_often
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.support.simulated.hub import hub  # noqa: F401
from tests.support.tiers import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

# On tensors this small, more threads only wait for each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
collect_less_often()


@pytest.fixture(scope="session")
def engines():
    with Engines(timeout=600) as engines:
        yield engines


@pytest.fixture
def verify_on_shared_engines(engines, monkeypatch):
    """Each `verify` would otherwise import vLLM in a new process."""
    monkeypatch.setattr(
        "brevitas_vllm.verification.verify.Engines", lambda **_: nullcontext(engines)
    )


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # Without either, Playwright takes the browser that `nox -s tests` had it install.
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture(scope="session")
def model():
    """By block: per-token input scales, static ones, none, and transforms with output scales."""
    rows = [SCHEMES["w8a8"], SCHEMES["w8a8-static-asym"], SCHEMES["w4a16"]]
    rows.append(replace(FEATURES["rotation-smooth"], output=SCHEMES["w8a8"].settings))
    return quantized_model("llama", torch.bfloat16, rows)


@pytest.fixture(scope="session")
def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(model, folder)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    """A copy of the checkpoint that a test may damage."""
    return shutil.copytree(exported, tmp_path / "copy")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A float model, with a tokenizer for the words w0 to w369."""
    folder = tmp_path_factory.mktemp("source")
    tiny_model("llama", torch.float32).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(370)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    return folder
