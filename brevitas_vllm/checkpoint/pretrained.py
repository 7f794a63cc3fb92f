"""The float model that `brevitas-vllm quantize` starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME
from transformers.utils.hub import cached_file

from ..errors import RefusedError
from ..lockstep.rebuild import auto_class
from ..models.architectures import architecture_of
from ..models.preparation import prepare
from .files import VISIBLE, read_headers, read_json, refuse_brevitas_export
from .limits import check_limits
from .reader import check_finite

_DAMAGED = "The model is damaged, or its config.json is that of other weights; fetch it again."
# The first class that finds one of its files loads them.
_PROCESSORS: dict[Any, tuple[str, ...]] = {
    AutoProcessor: (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME),
    AutoTokenizer: ("tokenizer_config.json", "tokenizer.json"),
}


@dataclass(frozen=True)
class PretrainedModel:
    name: str  # a folder, or a name on Hugging Face
    trust_remote_code: bool = False

    def _check_files(self) -> None:
        """transformers would fail on these without naming the file."""
        if (folder := Path(self.name)).is_dir():
            refuse_brevitas_export(folder)
            check_limits(read_json(folder / "config.json", _DAMAGED))
            for file in sorted(folder.glob(VISIBLE)):
                read_headers([file], _DAMAGED)
        elif folder.exists() or self.name.startswith((".", "/", "~")):
            raise RefusedError("it is no folder. Name the one that has config.json.")

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Yields the model's config."""
        try:
            self._check_files()
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            if getattr(config, "quantization_config", None):
                raise ValueError("it is quantized already. Start from the float model.")
            # A config can name a repository here, whose code transformers would fetch and run.
            config._attn_implementation = config._experts_implementation = None
            if translate := architecture_of(config.model_type).stored.config:
                translate(config.to_dict())  # refuses a variant before any work is done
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
        return bool(cached_file(self.name, file, _raise_exceptions_for_missing_entries=False))

    def processor(self) -> Any:
        """The tokenizer, with what prepares images if the model takes any. None without either."""
        with self._loading():
            for loader, files in _PROCESSORS.items():
                if any(map(self._has, files)):
                    return loader.from_pretrained(
                        self.name, trust_remote_code=self.trust_remote_code
                    )
        return None

    def model(self, dtype: Any = "auto") -> Any:
        with self._loading() as config:
            model, found = auto_class(config).from_pretrained(
                self.name,
                config=config,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            if problem := next(_problems(model, found), None):
                raise RefusedError(problem)
        return prepare(model)


def _problems(model: Any, found: dict[str, Any]) -> Iterator[str]:
    """transformers only warns of these, and fills the gaps with random numbers."""
    for name in sorted(found["missing_keys"]):
        yield f"{name} is missing. {_DAMAGED}"
    for name, stored, needed in sorted(found["mismatched_keys"]):
        yield f"{name} has shape {list(stored)}, but config.json needs {list(needed)}. {_DAMAGED}"
    for name in sorted(found["unexpected_keys"]):
        yield (
            f"{name} has no place in the model of config.json. If the model does without it, load "
            "the model with transformers and save it again, which drops it."
        )
    for name, parameter in model.named_parameters():
        check_finite(name, parameter.detach(), _DAMAGED)
