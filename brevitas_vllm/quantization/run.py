"""`brevitas_vllm.quantize`: from a float model to a checkpoint, by a preset or a recipe."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..checkpoint.provenance import Provenance
from ..utils.secrets import remember_file
from .options import QuantizeOptions

if TYPE_CHECKING:
    import torch

_Name = str | os.PathLike[str]


def quantize(
    model: _Name,
    output: _Name,
    *,
    scheme: str | None = None,
    config: _Name | None = None,
    calibration: _Name | None = None,
    calibration_tokens: int | None = None,
    bits: float | None = None,
    perplexity: _Name | None = None,
    keep_float: Iterable[str] | str = (),
    text_field: str | None = None,
    device: "str | torch.device | None" = None,
    revision: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    out: TextIO | None = None,
) -> Provenance:
    """Quantize a float model with Brevitas, and write it to the new or empty folder `output`.

    The arguments are the options of `brevitas-vllm quantize`. `model` is a folder or a name on
    Hugging Face. Give either a preset's name as `scheme`, or a recipe's YAML file as `config`.
    `calibration` and `perplexity` each name a file or a data set with text. A preset that was
    interrupted resumes when it is called again with the same arguments.
    The summary is printed to `out`, which is stderr by default.

    The result has the keys of brevitas/provenance.json as attributes. Bad input, and anything that
    cannot be served exactly, raises `RefusedError`.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"`model` is a folder or a name on Hugging Face, and not a {type(model).__name__}. For "
            "a model that you have loaded and quantized yourself, use `export`."
        )
    options = QuantizeOptions(
        model=os.fspath(model),
        output=Path(output),
        scheme=scheme,
        config=None if config is None else Path(config),
        calibration=os.fspath(calibration) if calibration else None,
        calibration_tokens=calibration_tokens,
        bits=bits,
        perplexity=os.fspath(perplexity) if perplexity else None,
        keep_float=[keep_float] if isinstance(keep_float, str) else list(keep_float),
        text_field=text_field,
        device=None if device is None else str(device),
        revision=revision,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
    )
    if options.config:
        remember_file(options.config)
    options.check()
    # torch and Brevitas take seconds to import, which a mistyped option should not wait for.
    from .steps import write_checkpoint

    return write_checkpoint(options, out or sys.stderr)
