"""Single files of a model that is in a folder or on Hugging Face."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError


def model_file(
    model: str, name: str, revision: str | None = None, cache_dir: str | None = None
) -> Path | None:
    """None if the model has no such file. If that cannot be found out, it raises an `OSError`."""
    if Path(model).is_dir():
        return file if (file := Path(model, name)).exists() else None
    with suppress(RemoteEntryNotFoundError):
        try:
            return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir))
        except LocalEntryNotFoundError:
            # The cache remembers which files a model lacks. Offline, the user vouches for it.
            if not (is_offline_mode() or try_to_load_from_cache(model, name, cache_dir, revision)):
                raise
    return None
