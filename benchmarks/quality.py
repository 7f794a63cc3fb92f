"""`python -m benchmarks.quality`: `--bits 4.31` against llm-compressor's GPTQ at those bits.

Each tool runs in a process of its own, on the same samples, and is timed from its start to its
finished checkpoint. `evaluate` then serves both.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from brevitas_vllm import evaluate
from brevitas_vllm.quantization.solving.samples import read_calibration
from brevitas_vllm.utils.corpus import Corpus

_BITS, _TOKENS = 4.31, 16384


def _seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, cwd=Path(__file__).parent.parent)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or an absolute path")
    for option, about in {
        "--peer": "the Python of an environment that has the dependency group `checkpoints`",
        "--calibration": "a text for both tools",
        "--text": "a text of another kind, on which both are judged",
        "--output": "a new folder for the checkpoints and the report",
    }.items():
        parser.add_argument(option, type=lambda x: Path(x).absolute(), required=True, help=about)
    options = parser.parse_args()
    model, folder = options.model, options.output
    tokenizer, config = AutoTokenizer.from_pretrained(model), AutoConfig.from_pretrained(model)
    samples = read_calibration(Corpus(str(options.calibration)), tokenizer, config, _TOKENS).samples
    folder.mkdir(parents=True)
    (file := folder / "samples.json").write_text(json.dumps(samples), encoding="utf-8")
    theirs, ours = folder / "llm-compressor", folder / "ours"
    peer_seconds = _seconds(options.peer, "-m", "benchmarks.peer_gptq", model, file, theirs)
    seconds = _seconds(
        *(Path(sys.executable).with_name("brevitas-vllm"), "quantize", model, "-o", ours),
        *("--scheme=w4a16", f"--bits={_BITS}", f"--calibration={options.calibration}"),
        f"--calibration-tokens={_TOKENS}",
    )
    print(f"Time: {seconds:.0f} s against {peer_seconds:.0f} s, {seconds / peer_seconds:.2f} times")
    report = evaluate(
        [ours, theirs], original=model, text=options.text, layers=0, report=folder / "report"
    )
    kl, peer_kl = (each.quality.kl.value for each in report.checkpoints if each.quality)
    print(f"KL divergence: {kl:.4f} against {peer_kl:.4f}, {kl / peer_kl:.2f} times")


if __name__ == "__main__":
    main()
