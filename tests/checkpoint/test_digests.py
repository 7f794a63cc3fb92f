"""A tensor that is damaged but keeps its shape is refused by name, by all that read it."""

import shutil

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.digests import DIGESTS, tensor_digest
from brevitas_vllm.checkpoint.edits import EVALUATED
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.checkpoint.writer import write_weights
from brevitas_vllm.cli import main
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support import FROZEN
from tests.support.damage import config_of, tensors_of
from tests.support.scripts import exported_model, failures_after, refused, reload, run_steps

pytestmark = pytest.mark.usefixtures("verify_on_shared_engines")
DAMAGED = "does not have the bytes that it was written with"
CODES = "model.layers.1.mlp.up_proj.weight_packed"


@pytest.fixture(scope="module")
def weight_only(tmp_path_factory):
    return exported_model(tmp_path_factory.mktemp("sound") / "w8", "llama", [SCHEMES["w8a16"]] * 2)


def with_one_flip(source, folder, name, file="model.safetensors"):
    shutil.copytree(source, folder)
    with tensors_of(folder / file, with_digests=False) as tensors:
        tensors[name].view(-1).view(torch.uint8)[-2] ^= 1
    return folder


def test_a_digest_is_the_xxh3_of_the_stored_bytes():
    """The first is the published digest of no bytes."""
    assert tensor_digest(torch.empty(0, 3)) == "99aa06d3014798d86001c324468d497f"
    stored = torch.tensor([0x80, 0x3F, 0x00, 0xC0], dtype=torch.uint8)
    assert tensor_digest(torch.tensor([[1.0], [-2.0]]).bfloat16()) == tensor_digest(stored)
    assert tensor_digest(torch.tensor(1.0).bfloat16()) == tensor_digest(stored[:2])


@pytest.mark.parametrize(
    "command", ["verify", "verify --url=http://127.0.0.1:1", "convert -o out", "evaluate"]
)
def test_a_zeroed_end_of_the_file_is_refused(weight_only, tmp_path, monkeypatch, capsys, command):
    file = shutil.copytree(weight_only.folder, tmp_path / "copy") / "model.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    monkeypatch.chdir(tmp_path)
    to = ["--to=compressed-tensors"] * command.startswith("convert")
    assert main([*command.split(), "copy", *to]) == 2
    assert f".weight_packed {DAMAGED}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (CODES, "model.safetensors"),
        ("model.norm.weight", "model.safetensors"),
        ("model.layers.1.self_attn.k_proj.input_scale", EXTRAS),
    ],
)
def test_the_engine_refuses_one_flipped_bit(engines, exported, tmp_path, name, file):
    folder = with_one_flip(exported, tmp_path / "flipped", name, file)
    with pytest.raises(RefusedError, match=f"{name} {DAMAGED}"):
        run_steps(engines, folder)


def test_a_damaged_reload_leaves_the_engine_with_its_weights(engines, weight_only, tmp_path):
    folder = with_one_flip(weight_only.folder, tmp_path / "flipped", CODES)
    assert failures_after(engines, weight_only, refused(reload(folder), f"{CODES} {DAMAGED}")) == []


def test_weights_of_another_export_with_the_same_config_are_refused(weight_only, tmp_path):
    other = exported_model(tmp_path / "other", "llama", [SCHEMES["w8a16"]] * 2, seed=1).folder
    assert open_checkpoint(other).identity != open_checkpoint(weight_only.folder).identity
    shutil.copy(weight_only.folder / "model.safetensors", other)
    with pytest.raises(RefusedError, match=DAMAGED):
        open_checkpoint(other)


def test_other_shards_of_the_same_tensors_are_the_same_checkpoint(exported, folder):
    with tensors_of(folder / "model.safetensors") as tensors, config_of(folder):
        pass
    (folder / "model.safetensors").unlink()
    write_weights(tensors.items(), folder, shard_bytes=100_000)
    assert open_checkpoint(folder).identity == open_checkpoint(exported).identity


@pytest.mark.parametrize("lost", [[DIGESTS], [EVALUATED], [DIGESTS, EVALUATED]])
def test_a_checkpoint_that_lost_its_records_is_not_taken_for_an_older_one(folder, lost):
    for name in lost:
        (folder / name).unlink()
    with pytest.raises(RefusedError, match=f"{lost[0]} is missing"):
        Checkpoint(folder)


def test_the_verdict_on_an_earlier_release_says_that_its_bytes_were_not_checked():
    report = verify(FROZEN / "1-dense/checkpoint", workloads=["short"])
    assert report, str(report)
    assert "its bytes could not be checked" in str(report)
