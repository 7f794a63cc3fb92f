"""Loads a float model with transformers, for `quantize` and for `verify`."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig

from ..errors import RefusedError
from ..models.architectures import architecture_of
from ..models.building import auto_class, use_default_implementations
from ..models.configs import Config
from ..models.names import block_of, names_mtp
from ..models.offloading import Offloaded, share_tied_weights
from ..models.preparation import prepare
from ..utils.patching import replaced_attributes
from .companions import companions
from .files import VISIBLE, read_headers, read_json, refuse_brevitas_export
from .limits import check_limits
from .processors import load_processor
from .reader import check_finite

DAMAGED_MODEL = "The model is damaged, or its config.json is that of other weights; fetch it again."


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
    def loading(self) -> Iterator[Any]:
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

    def processor(self) -> Any:
        """The tokenizer, with what prepares images if the model takes any. None without either."""
        with self.loading():
            return load_processor(self.name, **self._options)

    def stored_config(self) -> Config:
        """As a checkpoint's config.json would describe this model."""
        with self.loading() as config:
            values = json.loads(config.to_json_string(use_diff=False))
            values.pop("auto_map", None)
            return architecture_of(config.model_type).stored.translate(values)

    @cached_property
    def companions(self) -> dict[str, Path]:
        with self.loading():
            return companions(self.name, self.revision)

    def load(
        self, dtype: Any = "auto", *, allow_unused: bool = False, offload_to: Path | None = None
    ) -> Any:
        """With `allow_unused`, the files may have tensors that the model does not need.

        With `offload_to`, the weights stay in their files. That folder gets those which
        transformers has to convert, such as experts.
        """
        on_disk = {"device_map": {"": "disk"}, "offload_folder": offload_to} if offload_to else {}
        # accelerate would warn the user of the offloading that is asked for here.
        quiet = replaced_attributes(logging.getLogger("accelerate.big_modeling"), disabled=True)
        with self.loading() as config, quiet:
            model, info = auto_class(config).from_pretrained(
                self.name,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                # On a GPU, transformers would download kernels to run in place of its own code.
                use_kernels=False,
                **self._options,
                **on_disk,
            )
            if offload_to:
                share_tied_weights(model)
            unexpected = () if allow_unused else info["unexpected_keys"]
            unused = (name for name in unexpected if not _is_for_mtp(name, config))
            if problem := next(_problems(model, info, unused), None):
                raise RefusedError(problem)
        return model

    def model(self, dtype: Any = "auto", offload_to: Path | None = None) -> Any:
        """Ready for Brevitas to quantize."""
        return prepare(self.load(dtype, offload_to=offload_to))


def _is_for_mtp(name: str, config: Any) -> bool:
    """transformers drops these layers too, but knows their numbers only in the published sizes."""
    text = config.get_text_config()
    counts = (getattr(text, key, 0) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    if not (count := next(filter(None, counts), 0)):
        return False
    follows = ".layers." in f".{name}" and 0 <= block_of(name) - text.num_hidden_layers < count
    return follows or names_mtp(name)


def _other_shape(name: str, stored: Iterable[int], needed: Iterable[int]) -> str:
    return f"{name} has shape {list(stored)}, but config.json needs {list(needed)}. {DAMAGED_MODEL}"


def _problems(model: Any, info: dict[str, Any], unused: Iterable[str]) -> Iterator[str]:
    """transformers only warns of these, and fills the gaps with random numbers."""
    for name in sorted(info["missing_keys"]):
        yield f"{name} is missing. {DAMAGED_MODEL}"
    for name, stored, needed in sorted(info["mismatched_keys"]):
        yield _other_shape(name, stored, needed)
    for name in sorted(unused):
        yield (
            f"{name} has no place in the model of config.json. If the model does without it, load "
            "the model with transformers and save it again, which drops it."
        )
    offloaded = Offloaded(model)
    for name, parameter in model.named_parameters():
        # transformers does not compare the shapes of the tensors that it leaves in their files.
        if (values := offloaded.read(parameter, name)).shape != parameter.shape:
            yield _other_shape(name, values.shape, parameter.shape)
        check_finite(name, values, DAMAGED_MODEL)
