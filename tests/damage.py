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
