"""These tests need torch, Triton and Brevitas, but neither vLLM nor transformers.

Without a GPU, they run in Triton's interpreter.
"""

import os

import pytest
import torch

from brevitas_vllm.utils.garbage import collect_less_often
from tests.support.tiers import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

collect_less_often()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)


def pytest_report_header():
    return (
        f"Triton on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'its interpreter'}"
    )


@pytest.fixture(autouse=True)
def _seeded_on_the_device():
    from brevitas_vllm.numerics.cublas import sum_in_float32

    sum_in_float32()
    torch.manual_seed(0)
    with DEVICE:
        yield
