"""`python -m mutants --url`: how many of the faults `verify --url` sees in a real server.

A mutant applies unless its edit takes effect only with quantized or transformed activations,
quantized attention or an adapter. Whether an API could show the fault plays no part in that.
"""

import contextlib
import io
import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

import brevitas_vllm
from brevitas_vllm import Report
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.lockstep.workloads import SERVER_WORKLOADS
from brevitas_vllm.utils.garbage import collect_less_often
from brevitas_vllm.verification.server.verify import verify_url
from brevitas_vllm_conformance.cases import Case, cases_for
from brevitas_vllm_fixtures.case_models import build_weight_only
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import DTYPES, tiny_processor
from tests.support.servers import ServerEndedError, serving_tiny

from .limits import LONG_MODEL, VERIFIED
from .mutant import Mutant
from .table import MUTANTS

_BY_KIND = {"Quantized attention": "quantized attention", "LoRA": "an adapter"}
_BY_KIND["Other method"] = "a checkpoint of another method"
_BY_NAME = {
    **dict.fromkeys(
        (
            *("cut_group_has_two_scales", "mx_scale_rounded_up", "int8_scale_from_127"),
            *("token_scale_from_one_rank", "quantizer_in_float32"),
            *("quantizer_skips_a_large_batch_end", "global_scale_of_the_first_expert"),
        ),
        "an activation quantizer",
    ),
    **dict.fromkeys(
        ("pairs_summed_in_16_bits", "kernel_wrong_for_16_tokens", "w8a8_reads_256_token_scales"),
        "the kernel that multiplies activations' codes",
    ),
    **dict.fromkeys(
        ("multiplier_of_rank_0", "rotation_dropped", "rotation_without_other_ranks"),
        "a transform of activations",
    ),
}
_CASES = {str(case): case for case in cases_for(full=False)}
_CASES |= {name: Case("types", own, "bf16", 1) for name, own in VERIFIED.items()}
# Only the first is a catch. A server that ends or errs has not been caught by a comparison.
CAUGHT, PASSES = "caught", "passes"
_NOT_STARTED, _ERROR, _INCONCLUSIVE = "does not start", "gives an error", "is inconclusive"


def why_not_applicable(name: str) -> str | None:
    """What the mutant needs that a weight-only model lacks, if anything."""
    return _BY_KIND.get(MUTANTS[name].kind) or _BY_NAME.get(name)


@cache
def _checkpoint(model: Case, scratch: Path, *, is_long: bool) -> Path:
    """The model of the suite's case, with only its weights quantized."""
    shape, folder = model.shape("cpu"), scratch / f"{model}-{is_long}"
    shape |= LONG_MODEL if is_long else {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        built = build_weight_only(model.table, model.architecture, model.dtype, **shape).model
        with contextlib.redirect_stderr(io.StringIO()):
            brevitas_vllm.export(built, folder, tiny_processor(built))
    return folder


def _verdict(folder: Path, url: str, mutant: Mutant | None) -> Report:
    """A workload is judged alone, so if one fails, the whole run would, and is not needed."""
    if mutant and mutant.workload in (None, *SERVER_WORKLOADS):
        verdict = verify_url(folder, url, workloads=[mutant.workload or "long"])
        if verdict.failures:
            return verdict
    return verify_url(folder, url)


def _outcome(name: str, mutant: Mutant | None, scratch: Path) -> tuple[str, str]:
    """What became of the server, and the details. Only the server has the fault."""
    case = _CASES[name]
    folder = _checkpoint(case.model, scratch, is_long=name in VERIFIED)
    dtype = str(DTYPES[case.dtype]).partition(".")[2]
    flags = f"--dtype={dtype}", f"--tensor-parallel-size={case.tp}", "--language-model-only"
    log = scratch / "server.log"
    with tempfile.TemporaryDirectory() as packages:
        if mutant:
            shutil.copytree(Path(brevitas_vllm.__file__).parent, Path(packages, "brevitas_vllm"))
            mutant.plant(Path(packages))
        environment = MODEL_TYPES[case.architecture].environment
        try:
            with (
                serving_tiny(folder, *flags, log=log, packages=packages, **environment) as url,
                contextlib.redirect_stderr(io.StringIO()),
            ):
                verdict = _verdict(folder, url, mutant)
        except ServerEndedError:
            error = re.search(r"(?<=[\])] )[\w.]+Error: .*", log.read_text(encoding="utf-8"))
            return _NOT_STARTED, error[0] if error else "its log names no error"
        except (EngineError, RefusedError) as error:
            return _ERROR, str(error)
    if verdict.failures:
        return CAUGHT, str(max(verdict.failed, key=lambda finding: finding.distance.share))
    closest = max(finding.distance.share for finding in verdict.findings)
    details = f"{closest:.0%} of a bound; {verdict.sensitivity}"
    return PASSES if verdict.passed else _INCONCLUSIVE, details


def run(names: Sequence[str]) -> int:
    torch.set_num_threads(1)
    collect_less_often()
    outcomes, alarms = {}, []
    cases = list(dict.fromkeys(MUTANTS[name].case for name in names))
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            # Each case also runs without a fault, since one that always fails would catch nothing.
            control, details = _outcome(case, None, Path(scratch))
            print(f"no fault in {case} {control}: {details}", flush=True)
            alarms += [case] * (control != PASSES)
            for name in (name for name in names if MUTANTS[name].case == case):
                outcomes[name], details = _outcome(case, MUTANTS[name], Path(scratch))
                print(f"{name} {outcomes[name]}: {details[:320]}", flush=True)
    counts = Counter(outcomes.values())
    print(f"\n`verify --url` caught {counts[CAUGHT]} of {len(names)}.")
    for outcome in (each for each in counts if each != CAUGHT):
        own = (name for name in names if outcomes[name] == outcome)
        print(f"With {counts[outcome]}, the server {outcome}:", *own)
    print(f"False alarms: {len(alarms)} in {len(cases)} cases.", *alarms)
    return int(bool(alarms) or 3 * counts[CAUGHT] < 2 * len(names))
