"""Ways to change a checkpoint on disk."""

import json
from contextlib import contextmanager

from safetensors.torch import load, save_file


@contextmanager
def tensors_of(file):
    tensors = load(file.read_bytes())
    yield tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)


@contextmanager
def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


def in_json(name, change):
    def damage(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return damage


def in_weights(change):
    def damage(folder):
        with tensors_of(folder / "model.safetensors") as tensors:
            change(tensors)

    return damage


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-50])
