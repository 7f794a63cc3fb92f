"""The options of `quantize`, and the checks that need no model. This module imports no torch."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.staging import check_target
from ..errors import RefusedError
from .presets import check_options


@dataclass(frozen=True)
class QuantizeOptions:
    model: str
    output: Path
    scheme: str | None = None
    config: Path | None = None
    calibration: str | None = None
    calibration_tokens: int | None = None
    bits: float | None = None
    perplexity: str | None = None
    keep_float: Sequence[str] = ()
    text_field: str | None = None
    device: str | None = None
    revision: str | None = None
    overwrite: bool = False
    trust_remote_code: bool = False

    def _check_preset(self, scheme: str) -> None:
        if (tokens := self.calibration_tokens) is not None:
            if type(tokens) is not int or tokens < 1:
                raise RefusedError(f"--calibration-tokens {tokens!r} is no whole number above 0.")
            if not self.calibration:
                raise RefusedError("--calibration-tokens needs text. Give some with --calibration.")
        if not isinstance(self.bits, int | float | None):
            raise RefusedError(f"--bits {self.bits!r} is no number.")
        check_options(scheme, bool(self.calibration), self.bits)

    def check(self) -> None:
        if importlib.util.find_spec("brevitas") is None:
            raise RefusedError("Brevitas is not installed. Install the `export` extra.")
        if (self.scheme is None) == (self.config is None):
            raise RefusedError("Give either a preset as `scheme`, or a recipe as `config`.")
        if self.scheme is not None:
            self._check_preset(self.scheme)
        elif self.bits is not None:
            raise RefusedError("--bits goes with --scheme. A recipe has its own weight_bit_width.")
        elif self.calibration_tokens is not None:
            raise RefusedError(
                "--calibration-tokens goes with --scheme. A recipe has its own nsamples and seqlen."
            )
        inputs = self.model, self.config, self.calibration, self.perplexity
        check_target(self.output, self.overwrite, *inputs)
