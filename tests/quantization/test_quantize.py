"""`brevitas_vllm.quantize`: its options, what it records, and resuming."""

import hashlib
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

from brevitas_vllm import RefusedError, quantize
from brevitas_vllm.checkpoint.provenance import PROVENANCE, read_provenance
from brevitas_vllm.cli import main
from brevitas_vllm.quantization import steps
from brevitas_vllm.quantization.recipe import read_recipe, recorded_settings
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from tests.support import FROZEN, ROOT
from tests.support.simulated.hub import COMMIT

USAGE = (ROOT / "docs/usage.md").read_text(encoding="utf-8")


def write_text(file, seed=0, words=600):
    file.write_text(" ".join(f"w{n}" for n in random.Random(seed).choices(range(370), k=words)))
    return file


def files(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def printed(capsys, *command):
    capsys.readouterr()
    assert main(list(map(str, command))) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def small(source, tmp_path_factory):
    """A float model with one block, and a card."""
    folder = shutil.copytree(source, tmp_path_factory.mktemp("small") / "float")
    tiny_model("llama", torch.float32, 1).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nTheirs.\n")
    return folder


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either a preset"),
        ({"scheme": "fp8", "config": "recipe.yml"}, "either a preset"),
        ({"scheme": "w4"}, "no preset"),
        ({"scheme": "fp8-kv"}, "needs text"),
        ({"scheme": "fp8", "bits": 4}, "--bits"),
        *(({"scheme": "w4a16", "bits": bits}, "--bits") for bits in (0, "4", float("nan"))),
        ({"scheme": "fp8", "calibration_tokens": 4096}, "needs text"),
        ({"scheme": "fp8", "calibration": "text", "calibration_tokens": 0}, "above 0"),
        ({"config": "recipe.yml", "bits": 4}, "goes with --scheme"),
        ({"config": "recipe.yml", "calibration_tokens": 4096}, "goes with --scheme"),
    ],
)
def test_options_are_checked_before_the_model_is_looked_for(tmp_path, options, cause):
    with pytest.raises(RefusedError, match=cause):
        quantize(tmp_path / "no model", tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_card_that_is_not_utf8_is_refused_before_any_work(tmp_path, small, encoding):
    folder = shutil.copytree(small, tmp_path / "float")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n“Theirs”", encoding=encoding)
    with pytest.raises(RefusedError, match=r"README\.md is not UTF-8"):
        quantize(folder, tmp_path / "out", scheme="w8a16")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_failure_after_the_export_leaves_nothing_to_resume(small, tmp_path, capsys, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "wrote", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(small, tmp_path / "out", scheme="w8a16", keep_float="*.self_attn.*")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "resume" not in capsys.readouterr().err.replace(str(tmp_path), "")


@pytest.mark.full
def test_a_model_that_moves_its_activations_to_its_own_device_runs_while_offloaded(
    tmp_path, capsys
):
    model = tiny_model("idefics3", torch.bfloat16)
    for part in model, tiny_processor(model):
        part.save_pretrained(tmp_path / "float")
    (text := tmp_path / "text.txt").write_text("<|endoftext|>" * 600, encoding="utf-8")
    options = f"--calibration={text}", f"--perplexity={text}", f"--output={tmp_path / 'out'}"
    assert main(["quantize", str(tmp_path / "float"), "--scheme=fp8-kv", *options]) == 0
    assert re.search(r"[\d.]+ before, [\d.]+ after", capsys.readouterr().out)


def test_a_loaded_model_is_sent_to_export(tmp_path):
    with pytest.raises(TypeError, match="use `export`"):
        quantize(torch.nn.Linear(1, 1), tmp_path / "out", scheme="fp8")


def test_a_checkpoint_says_how_it_was_made(small, tmp_path, capsys):
    text, out = write_text(tmp_path / "private.txt"), tmp_path / "out"
    options = {"calibration": text, "calibration_tokens": 512, "keep_float": "*.mlp.*"}
    made = quantize(small, out, scheme="w4a16", bits=4.5, **options)
    assert capsys.readouterr().out == ""
    assert {path.name for path in tmp_path.iterdir()} == {"private.txt", "out"}
    assert made == read_provenance(out)
    assert (made.recipe.preset, made.recipe.bits, made.calibration.tokens) == ("w4a16", 4.5, 512)
    assert "Qronos" in made.recipe.methods
    assert len(made.recipe.kept_in_float) == 3
    listing = subprocess.check_output(["sha256sum", "config.json", "model.safetensors"], cwd=small)
    assert (made.sha256, made.commit) == (hashlib.sha256(listing).hexdigest(), None)

    shown, card = printed(capsys, "inspect", out), ModelCard.load(out / "README.md")
    for page in shown, card.text:
        assert "Recipe: the preset w4a16 at 4.5 bits, with " in page
        assert f"512 tokens with the SHA-256 {made.calibration.sha256}" in page
        assert not any(word in page for word in ("private", small.parent.name, tmp_path.name))
    assert (card.data.license, card.text.endswith("Theirs.\n")) == ("mit", True)
    summary = json.loads(printed(capsys, "inspect", out, "--json"))
    assert summary["provenance"] == json.loads((out / PROVENANCE).read_bytes())

    (out / PROVENANCE).write_text("{")
    with pytest.warns(UserWarning, match="How the checkpoint was made is not shown"):
        assert json.loads(printed(capsys, "inspect", out, "--json"))["provenance"] is None


@pytest.mark.full
def test_a_model_from_the_hub_has_its_commit_even_after_conversion(hub, tmp_path, capsys):
    made = quantize("acme/float", tmp_path / "out", scheme="w8a16", revision="v2")
    assert (made.revision, made.commit, made.sha256) == ("v2", COMMIT, None)
    printed(capsys, "convert", tmp_path / "out", "--to=compressed-tensors", "-o", tmp_path / "ct")
    card = ModelCard.load(tmp_path / "ct/README.md")
    assert card.data.base_model == "acme/float"
    assert COMMIT in card.text
    assert "install the vLLM plugin" not in card.text


def test_a_recipe_is_recorded_without_secrets_and_paths(tmp_path):
    recipe = tmp_path / "recipe.yml"
    recipe.write_text(
        "weight_bit_width: 4\ngptq: false\ndataset: c4\nmodel: /home/me/model\nfine_tune: true\n"
        "hub_token: s3cr3t-value\noutput_dir: /home/me/runs\nrun_name: 2024-01-31\n"
    )
    arguments, _ = read_recipe(recipe, "/home/me/other")
    assert recorded_settings(recipe, arguments, has_own_text=True) == {
        "fine_tune": True,
        "hub_token": "[hidden]",
        "output_dir": "[path]",
        "run_name": "2024-01-31",
        "weight_bit_width": 4,
    }
    assert recorded_settings(recipe, arguments, has_own_text=False)["dataset"] == "c4"


def test_the_frozen_records_still_open():
    assert list(read_provenance(FROZEN / "1-evaluation").lines()) == []
    preset, recipe = (read_provenance(FROZEN / "1-recipes" / name) for name in ("preset", "config"))
    assert (preset.recipe.preset, preset.calibration.tokens) == ("w4a16", 512)
    assert "gptq: true" in str(recipe.recipe)


@pytest.mark.full
def test_the_recipe_of_the_docs(small, tmp_path, capsys):
    (recipe,) = re.findall(r"^```yaml\n(.*?)^```", USAGE, re.MULTILINE | re.DOTALL)
    (tmp_path / "w4a8.yml").write_text(recipe)
    text, out = write_text(tmp_path / "text.txt", words=128 * 512), tmp_path / "w4a8"
    made = quantize(small, out, config=tmp_path / "w4a8.yml", calibration=text)
    assert made.calibration.tokens >= 128 * 512
    assert 'Recipe: Brevitas\' entry point, with act_equalization: "layerwise", gptq: true' in (
        printed(capsys, "inspect", out)
    )


@pytest.mark.full
def test_the_python_of_the_docs(small, tmp_path):
    code = re.search(r"### In Python\n\n```python\n(.*?)```", USAGE, re.DOTALL)[1]
    write_text(tmp_path / "train.txt"), write_text(tmp_path / "test.txt", 1)
    command = [sys.executable, "-c", f"import brevitas_vllm\n{code.replace('MODEL', str(small))}"]
    made, evaluated = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-2:]
    assert "Qronos" in made
    assert evaluated.startswith("False ")


def test_only_the_same_settings_get_the_same_work_folder(small, tmp_path, monkeypatch):
    def folder_for(model=small, **options):
        def stop(*_, work, **__):
            raise InterruptedError(work)

        monkeypatch.setattr(steps, "solve_preset", stop)
        with pytest.raises(InterruptedError) as stopped:
            quantize(model, tmp_path / "out", **{"scheme": "w4a16", **options})
        return stopped.value.args[0]

    moved = shutil.copytree(small, tmp_path / "moved")
    assert folder_for(moved) == (first := folder_for())
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    others = [
        folder_for(moved),
        folder_for(scheme="w8a16"),
        folder_for(bits=4),
        folder_for(keep_float="*.o_proj"),
        *(folder_for(calibration=write_text(tmp_path / "text", seed)) for seed in (0, 1)),
    ]
    assert len({first, *others}) == 1 + len(others)


@pytest.mark.full
@pytest.mark.parametrize("options", ["--scheme=w4a16 --bits=4.2", "--scheme=mxfp4"])
def test_a_run_that_is_killed_and_resumed_writes_the_same_bytes(source, tmp_path, options):
    text = write_text(tmp_path / "text.txt", words=8192)
    program = Path(sys.executable).with_name("brevitas-vllm")
    command = [program, "quantize", source, *options.split(), "--calibration", text, "-o"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    with subprocess.Popen([*command, tmp_path / "resumed"]) as killed:
        while killed.poll() is None and len(list(tmp_path.glob(".resumed.work-*/layers/*"))) < 10:
            time.sleep(0.005)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "resumed").exists()
    resumed = subprocess.run([*command, tmp_path / "resumed"], stderr=subprocess.PIPE, text=True)
    assert (resumed.returncode, "Resuming from" in resumed.stderr) == (0, True), resumed.stderr
    assert files(tmp_path / "resumed") == files(tmp_path / "whole")
    assert {path.name for path in tmp_path.iterdir()} == {"text.txt", "whole", "resumed"}
