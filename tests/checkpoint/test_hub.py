"""Models by name, from a simulated hub."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from brevitas_vllm.checkpoint.files import QUANTIZERS
from brevitas_vllm.checkpoint.hub import model_file
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.cli import main
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.lockstep.recordings.requests import Request
from tests.support.simulated.hub import COMMIT, Hub


def test_a_lost_connection_is_not_taken_for_a_missing_file(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The library waits between its retries.
    assert model_file("acme/float", "tokenizer.json", "v2").exists()
    assert model_file("acme/float", "processor_config.json", "v2") is None
    hub.shutdown(), hub.server_close()
    assert model_file("acme/float", "tokenizer.json", "v2").exists()
    assert model_file("acme/float", "processor_config.json", "v2") is None
    with pytest.raises(OSError, match="connection"):
        model_file("acme/float", "tokenizer_config.json", "v2")


def test_a_mirror_that_gives_no_reason_for_a_404_lacks_the_file(hub, monkeypatch):
    monkeypatch.setattr(Hub, "answer", lambda _: (404, "", b""))
    assert model_file("acme/float", "processor_config.json", "v2") is None


@pytest.mark.full
def test_quantize_takes_a_revision(hub, tmp_path, capsys):
    command = "quantize", "acme/float", "--scheme=w8a16", "-o", str(tmp_path / "out")
    assert main(command) == 2
    assert "Cannot load the model acme/float" in capsys.readouterr().err
    assert main([*command, "--revision=v2"]) == 0
    assert (tmp_path / "out/tokenizer.json").exists()


def test_verify_takes_a_revision_and_a_download_folder(hub, tmp_path, capsys):
    command = (
        "verify",
        "acme/ours",
        "--tp=5",
        f"--engine-arg=download_dir={json.dumps(str(tmp_path))}",
    )
    assert main(command) == 2
    assert "could be fetched" in capsys.readouterr().err
    assert main([*command, "--revision=v2"]) == 2
    assert "divisible" in capsys.readouterr().err
    assert (tmp_path / "models--acme--ours/snapshots" / COMMIT / EXTRAS).exists()


def test_inspect_takes_a_name_and_downloads_no_weights(hub, exported, capsys):
    assert main(["inspect", str(exported), "--json"]) == 0
    local = capsys.readouterr().out
    assert main(["inspect", "acme/ours", "--revision=v2", "--json"]) == 0
    assert capsys.readouterr().out == local
    assert 0 < hub.sent["model.safetensors"] < (exported / "model.safetensors").stat().st_size / 4


def test_inspect_refuses_a_model_on_the_hub_by_its_name(hub, folder, capsys):
    hub.folders["cut"] = folder
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    for name, cause in [
        ("acme/float", "acme/float is not a brevitas-vllm checkpoint"),
        ("acme/cut", "acme/cut/model.safetensors is cut short"),
    ]:
        assert main(["inspect", name, "--revision=v2"]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.full
def test_an_engine_fetches_our_files_into_its_download_folder(hub, tmp_path):
    arguments = {"revision": "v2", "download_dir": str(tmp_path / "own")}
    with Engines(600) as engines:
        engines.run(Job("acme/ours", "bfloat16", 1, just(Request([5])), arguments))
    assert [file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob(EXTRAS)] == ["own"]


def test_a_tokenizers_code_is_fetched_for_verify(hub, source, tmp_path):
    hub.folders["coded"] = shutil.copytree(source, tmp_path / "coded")
    (tmp_path / "coded/tokenization_own.py").write_text("raise SystemExit")
    assert (open_checkpoint("acme/coded", "v2").folder / "tokenization_own.py").exists()


def test_brevitas_own_export_is_known_on_the_hub_too(hub, source, tmp_path):
    from brevitas_vllm.plugin.model_config import _is_brevitas_export

    hub.folders["export"] = shutil.copytree(source, tmp_path / "export")
    (tmp_path / "export" / QUANTIZERS).write_text("{}")
    config = {"hf_config": AutoConfig.from_pretrained(source), "revision": "v2"}
    assert _is_brevitas_export(SimpleNamespace(model="acme/export", **config))
    assert not _is_brevitas_export(SimpleNamespace(model="acme/float", **config))
