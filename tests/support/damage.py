"""Ways to change a checkpoint on disk."""

import json
from contextlib import contextmanager

from safetensors.torch import load

from brevitas_vllm.checkpoint.digests import DIGESTS, Digests, read_digests
from brevitas_vllm.checkpoint.files import read_metadata, write_record
from brevitas_vllm.checkpoint.writer import save_tensors


@contextmanager
def tensors_of(file, *, with_digests=True):
    """By default the digests follow, as if a faulty exporter had written these tensors."""
    tensors = load(file.read_bytes())
    names = set(tensors)
    yield tensors
    digests = save_tensors(tensors, file, **read_metadata(file))
    folder = file.parents[file.parent.name == "brevitas"]
    if with_digests and (earlier := read_digests(folder / DIGESTS)):
        others = {name: each for name, each in earlier.tensors.items() if name not in names}
        write_record(folder / DIGESTS, Digests(tensors=others | digests))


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
