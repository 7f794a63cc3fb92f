"""Some files of a model that is in a folder or on Hugging Face. This module imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import (
    hf_hub_download,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..errors import RefusedError


def is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # `out/w8a8` is a mistyped folder if `out` exists.
    return not Path(Path(name).parts[0]).exists()


def fetch(name: str, files: list[str], options: Mapping[str, Any]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=files, **options))
    except OSError as error:
        cause = " ".join(str(error).split())[:300]
        raise RefusedError(
            f"There is no folder {name}, and no such model could be fetched from Hugging Face: "
            + cause
        ) from None


def model_file(
    model: str, name: str, revision: str | None = None, cache_dir: str | None = None
) -> Path | None:
    """None if the model has no such file. If that cannot be found out, it raises an `OSError`."""
    if Path(model).is_dir():
        return file if (file := Path(model, name)).exists() else None
    try:
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror answers with a bare 404. Without an answer, the cache may remember that the model
        # lacks the file, and in offline mode the user vouches that the cache is complete.
        cause = error.__cause__
        is_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
        if not (
            is_404 or is_offline_mode() or try_to_load_from_cache(model, name, cache_dir, revision)
        ):
            raise
        return None
