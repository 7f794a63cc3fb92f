"""Loads a float model with transformers, for `quantize` and for `verify`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ..errors import RefusedError
from ..models.architectures import architecture_of
from ..models.building import auto_class, use_default_implementations
from ..models.offloading import Offloaded, share_tied_weights
from ..models.preparation import prepare
from .files import VISIBLE, read_headers, read_json, refuse_brevitas_export
from .hub import model_file
from .limits import check_limits
from .reader import check_finite

DAMAGED_MODEL = "The model is damaged, or its config.json is that of other weights; fetch it again."
# The first of these classes that finds one of its files is used.
_PROCESSORS: dict[Any, tuple[str, ...]] = {
    AutoProcessor: (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME),
    AutoTokenizer: ("tokenizer_config.json", "tokenizer.json"),
}


@dataclass(frozen=True)
class PretrainedModel:
    name: str  # a folder, or a name on Hugging Face
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def _options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, "revision": self.revision}

    def _check_files(self) -> None:
        """transformers would fail on these without naming the file."""
        if (folder := Path(self.name)).is_dir():
            refuse_brevitas_export(folder)
            check_limits(read_json(folder / "config.json", DAMAGED_MODEL))
            for file in sorted(folder.glob(VISIBLE)):
                read_headers([file], DAMAGED_MODEL)
        elif folder.exists() or self.name.startswith((".", "/", "~")):
            raise RefusedError("it is no folder. Name the one that has config.json.")

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Yields the model's config."""
        try:
            self._check_files()
            config = AutoConfig.from_pretrained(self.name, **self._options)
            if getattr(config, "quantization_config", None):
                raise ValueError("it is quantized already. Start from the float model.")
            use_default_implementations(config)
            if translate := architecture_of(config.model_type).stored.config:
                translate(config.to_dict())  # This refuses a variant before any work is done.
            yield config
        except (AttributeError, ImportError, TypeError) as error:
            if not self.trust_remote_code:
                raise
            raise RefusedError(
                f"The code that comes with {self.name} does not run on this release of "
                f"transformers ({error}). Update it, or start from a conversion of the model."
            ) from error
        except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
            cause = str(error).replace(
                "the argument `trust_remote_code=True`", "--trust-remote-code"
            )
            raise RefusedError(f"Cannot load the model {self.name}: {cause}") from None

    def _has(self, file: str) -> bool:
        return bool(model_file(self.name, file, self.revision))

    def processor(self) -> Any:
        """The tokenizer, with what prepares images if the model takes any. None without either."""
        with self._loading():
            for loader, files in _PROCESSORS.items():
                if any(map(self._has, files)):
                    return loader.from_pretrained(self.name, **self._options)
        return None

    def load(
        self, dtype: Any = "auto", *, allow_unused: bool = False, offload_to: Path | None = None
    ) -> Any:
        """With `allow_unused`, the files may have tensors that the model does not need.

        With `offload_to`, the weights stay in their files. That folder gets those which
        transformers has to convert, such as experts.
        """
        on_disk = {"device_map": {"": "disk"}, "offload_folder": offload_to} if offload_to else {}
        with self._loading() as config:
            model, info = auto_class(config).from_pretrained(
                self.name,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
                **on_disk,
            )
            if offload_to:
                share_tied_weights(model)
            unused = () if allow_unused else info["unexpected_keys"]
            if problem := next(_problems(model, info, unused), None):
                raise RefusedError(problem)
        return model

    def model(self, dtype: Any = "auto", offload_to: Path | None = None) -> Any:
        """Ready for Brevitas to quantize."""
        return prepare(self.load(dtype, offload_to=offload_to))


def _problems(model: Any, info: dict[str, Any], unused: Iterable[str]) -> Iterator[str]:
    """transformers only warns of these, and fills the gaps with random numbers."""
    for name in sorted(info["missing_keys"]):
        yield f"{name} is missing. {DAMAGED_MODEL}"
    for name, stored, needed in sorted(info["mismatched_keys"]):
        shapes = f"{list(stored)}, but config.json needs {list(needed)}"
        yield f"{name} has shape {shapes}. {DAMAGED_MODEL}"
    for name in sorted(unused):
        yield (
            f"{name} has no place in the model of config.json. If the model does without it, load "
            "the model with transformers and save it again, which drops it."
        )
    offloaded = Offloaded(model)
    for name, parameter in model.named_parameters():
        check_finite(name, offloaded.read(parameter, name), DAMAGED_MODEL)
