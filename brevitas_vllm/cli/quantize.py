"""`brevitas-vllm quantize`."""

import argparse
import importlib.util
import logging
import tempfile
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..quantization.presets import CALIBRATED_PRESETS, PRESETS
from .options import LIST, TEXT
from .output import add_output_options, print_lines, wrote

_LESS_MEMORY = (
    "Free the device, or pass --device cpu. A recipe uses the GPUs in CUDA_VISIBLE_DEVICES, and "
    "needs less of them with a lower nsamples or seqlen."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("quantize", help="quantize a model with Brevitas and export it")
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument(
        "--scheme", choices=PRESETS | CALIBRATED_PRESETS, help="a preset; only fp8-kv needs data"
    )
    how.add_argument(
        "--config", type=Path, metavar="YAML", help="a recipe for Brevitas' LLM entry point"
    )
    parser.add_argument("--calibration", metavar="TEXT", help=f"for a recipe or fp8-kv: {TEXT}")
    parser.add_argument(
        "--perplexity", metavar="TEXT", help="report it before and after, and record it"
    )
    parser.add_argument(
        "--keep-float", **LIST, help="linear layers to leave in float, by names or patterns with *"
    )
    parser.add_argument(
        "--text-field", metavar="NAME", help="of a record in TEXT (default: text, or messages)"
    )
    parser.add_argument(
        "--device", help="for a preset and for --perplexity (default: the accelerator, if any)"
    )
    parser.add_argument("--revision", help="of a MODEL on Hugging Face")
    add_output_options(parser)
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.staging import check_target

    if importlib.util.find_spec("brevitas") is None:
        raise RefusedError("Brevitas is not installed. Install the `export` extra.")
    if options.calibration and options.scheme in PRESETS:
        raise RefusedError(
            f"{options.scheme} needs no calibration data; --calibration goes with --config, or "
            f"with {', '.join(CALIBRATED_PRESETS)}."
        )
    if options.scheme in CALIBRATED_PRESETS and not options.calibration:
        raise RefusedError(
            f"{options.scheme} needs text for the KV cache's scales. Give some with --calibration."
        )
    inputs = options.model, options.config, options.calibration, options.perplexity
    check_target(options.output, options.overwrite, *inputs)
    from ..checkpoint.pretrained import PretrainedModel
    from ..checkpoint.provenance import Provenance, stored_name
    from ..exporting.live.export import export_quietly
    from ..exporting.tokenization import tokenizer_caveats
    from ..quantization.run import quantize
    from ..utils.corpus import Corpus
    from ..utils.devices import naming_lack_of_memory, usable_device

    # accelerate warns that the model is offloaded, which is just what a preset asks for.
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    device, how = usable_device(options.device), options.scheme or options.config
    calibration, evaluation = (name and Corpus(name, options.text_field) for name in inputs[2:])
    source = PretrainedModel(options.model, options.trust_remote_code, options.revision)
    with tempfile.TemporaryDirectory() as scratch, naming_lack_of_memory(_LESS_MEMORY):
        files = source.companions
        model, processor, perplexity = quantize(
            source, how, calibration, evaluation, device, Path(scratch), options.keep_float
        )
        name = stored_name(options.model, options.output)
        provenance = Provenance(original=name, revision=options.revision)
        export_quietly(
            model,
            options.output,
            processor,
            files,
            overwrite=options.overwrite,
            provenance=provenance,
        )
        print_lines([*tokenizer_caveats(files), *wrote(options.output)])
        # This comes last, so that running out of memory here does not cost the checkpoint.
        if perplexity:
            perplexity.measure(model)
            print_lines([perplexity])
            recorded = perplexity.recorded(options.output)
            provenance.model_copy(update={"perplexity": recorded}).write(options.output)
    return 0
