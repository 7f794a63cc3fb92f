import os
import shutil

import pytest
import torch

from brevitas_vllm import export
from brevitas_vllm.engine import Engines
from brevitas_vllm_fixtures.schemes import quantized_model

# On tensors this small, more threads only wait for each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def engines():
    with Engines(timeout=600) as engines:
        yield engines


@pytest.fixture(scope="session")
def model():
    """Block 0 has per-token input scales, block 1 static ones, and block 2 none."""
    return quantized_model("llama", torch.bfloat16, ["w8a8", "w8a8-static-asym", "w4a16"])


@pytest.fixture(scope="session")
def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(model, folder)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    """A copy of the checkpoint that a test may damage."""
    return shutil.copytree(exported, tmp_path / "copy")
