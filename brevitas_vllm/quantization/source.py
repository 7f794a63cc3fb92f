"""Which float model a checkpoint is made from."""

import hashlib
from pathlib import Path

from tqdm import tqdm

from ..checkpoint.files import VISIBLE
from ..checkpoint.hub import model_file
from ..checkpoint.pretrained import PretrainedModel

# The files that decide what a model computes.
_MODEL_FILES = "config.json", VISIBLE, "pytorch_model*.bin", "*.index.json"


def commit_of(source: PretrainedModel) -> str | None:
    """None for a folder. The cache names each snapshot's folder after its commit."""
    if Path(source.name).is_dir():
        return None
    with source.loading():
        config = model_file(source.name, "config.json", source.revision)
    return config.parent.name if config else None


def digest_of(source: PretrainedModel) -> str | None:
    """For a folder, the digest of what `sha256sum` prints for its files. Otherwise None."""
    if not (folder := Path(source.name)).is_dir():
        return None
    patterns = *_MODEL_FILES, *["*.py"] * source.trust_remote_code
    files = sorted({file for each in patterns for file in folder.glob(each) if file.is_file()})
    listing = hashlib.sha256()
    for file in tqdm(files, "Reading the model", unit="file", disable=None, delay=2):
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        listing.update(f"{digest}  {file.name}\n".encode(errors="surrogateescape"))
    return listing.hexdigest()
