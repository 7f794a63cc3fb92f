"""The float model that `brevitas-vllm quantize` starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME
from transformers.utils.hub import cached_file

from ..architectures import architecture
from ..errors import RefusedError
from ..lockstep.rebuild import auto_class
from ..preparation import prepare

# The first class that finds one of its files loads them.
_PROCESSORS: dict[Any, tuple[str, ...]] = {
    AutoProcessor: (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME),
    AutoTokenizer: ("tokenizer_config.json", "tokenizer.json"),
}


@dataclass(frozen=True)
class Source:
    name: str  # a folder, or a name on Hugging Face
    trust_remote_code: bool = False

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Yields the model's config."""
        try:
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            if getattr(config, "quantization_config", None):
                raise ValueError("it is quantized already. Start from the float model.")
            if translate := architecture(config.model_type).stored.config:
                translate(config.to_dict())  # refuses a variant before any work is done
            yield config
        except (AttributeError, ImportError, TypeError) as error:
            if not self.trust_remote_code:
                raise
            raise RefusedError(
                f"The code that comes with {self.name} does not run on this release of "
                f"transformers ({error}). Update it, or start from a conversion of the model."
            ) from error
        except (OSError, ValueError) as error:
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
            model = auto_class(config).from_pretrained(
                self.name, dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        return prepare(model)
