"""Each command answers a damaged folder with one message that names the cause, and status 2."""

import json
import os
import shutil

import pytest
import torch

from brevitas_vllm.checkpoint.files import INDEX
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from tests.support.damage import config_of, cut, in_json, in_weights, tensors_of

NORM, WEIGHTS = "model.norm.weight", "model.safetensors"


def configured(**values):
    return in_json("config.json", lambda config: config.update(values))


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def indexed(weight_map):
    return written(INDEX, json.dumps({"weight_map": weight_map}).encode())


def saved_as(encoding):
    return lambda f: (f / "config.json").write_text((f / "config.json").read_text(), encoding)


def linked_out(folder):
    (folder / WEIGHTS).symlink_to((folder / WEIGHTS).rename(folder.parent / WEIGHTS))


def copied_twice(folder):
    shutil.copy(folder / WEIGHTS, folder / "b.safetensors")
    indexed({"a": WEIGHTS, "b": "b.safetensors"})(folder)


def as_fp8(config):
    """Its tensors would have the same shapes and dtypes."""
    element = {"exponent_bits": 4, "mantissa_bits": 3, "exponent_bias": 7, "max_value": 448}
    config["quantization_config"]["schemes"]["s0"]["weight"]["element"] = element | {
        "kind": "float"
    }


def stray_extra(folder):
    with tensors_of(folder / EXTRAS) as tensors:
        tensors["lm_head.input_scale"] = torch.ones(())


# For a float model and for a checkpoint.
EITHER = {
    "model.safetensors is cut short": cut(WEIGHTS),
    "is no safetensors file": written(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"),
    "config.json is not valid JSON": cut("config.json"),
    "config.json as UTF-8": saved_as("utf-16"),
    "without a byte-order mark": saved_as("utf-8-sig"),
    "There is no file": lambda folder: (folder / "config.json").unlink(),
    f"{NORM} is missing": in_weights(lambda t: t.pop(NORM)),
    "stray\\x1b[2J.weight": in_weights(lambda t: t.update({"stray\x1b[2J.weight": torch.ones(1)})),
    "[191]": in_weights(lambda t: t.update({NORM: t[NORM][1:]})),
    "num_hidden_layers is 1000000000, but the limit": configured(num_hidden_layers=10**9),
    "vocab_size is 1000000000000, but the limit": configured(vocab_size=10**12),
    "rope_parameters.factor is 1e+30": configured(rope_parameters={"factor": 1e30}),
}
CHECKPOINT = EITHER | {
    "extras.safetensors is missing": lambda folder: (folder / EXTRAS).unlink(),
    "lm_head.input_scale in brevitas/extras": stray_extra,
    f"{NORM} is uint8 [192]": in_weights(lambda t: t.update({NORM: t[NORM].byte()})),
    "hidden_size = 96, but the weights were written with 192": configured(hidden_size=96),
    "tie_word_embeddings = True": configured(tie_word_embeddings=True),
    "names ../model.safetensors, which is no": indexed({"a": "../model.safetensors"}),
    "quantization_config = 'sha256": in_json("config.json", as_fp8),
    "names model.bin, which is no safetensors file": indexed({"a": "model.bin"}),
    "has no weight_map of file names": indexed([WEIGHTS]),
    "leads outside its folder": linked_out,
    "is in both": copied_twice,
    "has old.safetensors, but no": written("old.safetensors", b""),
    "is no inventory": written("brevitas/inventory.json", b"{}"),
}
NOT_FINITE = {f"{NORM} has values that are not finite": in_weights(lambda t: t[NORM].div_(0))}
BY_COMMAND = {
    "inspect": CHECKPOINT,
    "verify": CHECKPOINT
    | NOT_FINITE
    | {"cannot build the model": configured(rope_parameters={"rope_type": "none"})},
    "quantize --scheme=w8a16 -o out": EITHER
    | NOT_FINITE
    | {"layers.1.": configured(num_hidden_layers=1)},
}


@pytest.mark.parametrize(
    ("command", "cause"), [(command, cause) for command, own in BY_COMMAND.items() for cause in own]
)
def test_damage(source, exported, tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(source if "quantize" in command else exported, tmp_path / "model")
    BY_COMMAND[command][cause](folder)
    assert main([*command.split(), str(folder)]) == 2
    message = capsys.readouterr().err.rpartition("brevitas-vllm: ")[2]
    assert cause in message
    assert message.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_folder_in_hugging_faces_cache_opens(exported, tmp_path):
    snapshot, blobs = (tmp_path / "models--a--b" / name for name in ("snapshots/1", "blobs"))
    shutil.copytree(exported, blobs)
    shutil.copytree(blobs, snapshot, copy_function=os.symlink)
    (snapshot / "._model.safetensors").write_text("as macOS leaves it")
    assert main(["inspect", str(snapshot)]) == 0


def test_code_that_a_folder_names_is_not_run(source, folder, tmp_path):
    floats = shutil.copytree(source, tmp_path / "float")
    for each in (floats, folder):
        (each / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        with config_of(each) as config:
            config["auto_map"] = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
            # With its `kernels` package, transformers takes this for a repository of code.
            config["attn_implementation"] = "nobody/nothing"
    assert main(["quantize", str(floats), "--scheme=w8a16", "-o", str(tmp_path / "out")]) == 0
    assert not list((tmp_path / "out").glob("*.py"))
    rebuilt_reference(Checkpoint(folder))
    assert not (tmp_path / "ran").exists()
