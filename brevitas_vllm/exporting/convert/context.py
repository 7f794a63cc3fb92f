"""What holds for a whole conversion, and the record of what it assumed."""

from collections import defaultdict
from dataclasses import dataclass, field, fields

import torch

from ...errors import RefusedError
from .options import ConvertOptions, flag

EXPORT_DIRECTLY = "Export the live model with `brevitas_vllm.export`."
DAMAGED = "The export is damaged, or mixes the files of two models; copy or export it again."


@dataclass(frozen=True)
class Dtypes:
    written: torch.dtype  # the model's when Brevitas exported it
    evaluated: torch.dtype  # the model's when Brevitas quantized and evaluated it
    served: torch.dtype

    @property
    def upcast(self) -> bool:
        return self.written != self.evaluated


@dataclass(frozen=True)
class ConvertContext:
    options: ConvertOptions
    dtypes: Dtypes
    _notes: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    _used: set[str] = field(default_factory=lambda: {"dtype"})

    def note(self, layer: str, text: str) -> None:
        self._notes[text][layer] = None

    def use(self, option: str) -> None:
        self._used.add(option)

    def ask(self, layer: str, option: str, assumption: str) -> None:
        """An option decides something about this layer. If it is not given, note the assumption."""
        self.use(option)
        if option not in self._given():
            self.note(layer, f"Assumed {assumption}; if not, pass {flag(option)}")

    def _given(self) -> list[str]:
        return [
            f.name for f in fields(ConvertOptions) if getattr(self.options, f.name) is not f.default
        ]

    def lines(self) -> list[str]:
        unused = [option for option in self._given() if option not in self._used]
        if "input_format" in unused:
            raise RefusedError(
                f"--input-format is {self.options.input_format}, but no per-row quantizer in "
                "brevitas_config.json has that format's largest value. Name another, or none."
            )
        lines = []
        for text, (first, *others) in self._notes.items():
            where = f"{len(others) + 1} layers, such as {first}" if others else first
            lines.append(f"{text} ({where}).")
        return lines + [f"{flag(option)} concerns no layer of this export." for option in unused]
