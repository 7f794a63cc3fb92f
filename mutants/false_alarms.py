"""`python -m mutants.false_alarms MODEL ...`: runs a sound engine on many seeds' requests.

All seeds share one engine, since starting and compiling it takes longer than they do. Exits with 1
if any comparison fails.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli.options import LIST
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.lockstep.compare import lockstep
from brevitas_vllm.lockstep.findings import Finding
from brevitas_vllm.lockstep.recordings.engine_run import EngineRun
from brevitas_vllm.lockstep.references.reference import Reference
from brevitas_vllm.lockstep.workloads import SHORT
from brevitas_vllm.lockstep.workloads.base import EngineFacts
from brevitas_vllm.numerics.slopes import Slope
from brevitas_vllm.utils.engine_args import ENGINE_ARG
from brevitas_vllm.verification.run import as_compared, default_reference, short_requests
from brevitas_vllm.verification.setup import Setup, jobs
from brevitas_vllm.verification.sizes import affordable_scale
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import DTYPES, tiny_model


def findings_of_seeds(
    engines: Engines, reference: Reference, setup: Setup, seeds: int
) -> list[Finding]:
    """Each finding's workload has its seed after its name."""
    reference, sampling = as_compared(reference, short_requests(reference, setup)[-1], 0)
    device = torch.device(engines.platform.device)
    scale = affordable_scale(reference, sampling, device, None)
    workloads, findings = {}, list[Finding]()
    for seed in range(seeds):
        own = replace(setup, seed=seed)
        job, *_ = jobs(own, reference, short_requests(reference, own), sampling, scale)
        workloads |= {f"{name}, seed {seed}": plan for name, plan in job.workloads.items()}

    def compare(run: EngineRun, _: EngineFacts) -> None:
        findings.extend(lockstep(reference, run, device))
        run.discard_files()

    engines.run(replace(job, workloads=workloads), compare)
    return findings


def _summary(findings: list[Finding]) -> str:
    def largest(of_slopes: bool) -> str:
        own = (each for each in findings if isinstance(each.distance, Slope) == of_slopes)
        closest = max(own, key=lambda each: each.distance.share)
        return f"{closest.distance.share:.0%} at {closest.place}"

    runs, alarms = {each.workload for each in findings}, [x for x in findings if not x.ok]
    line = (
        f"{len(runs)} runs, {len(findings)} comparisons, {len(alarms)} false alarms. The largest "
        f"share of a bound is {largest(False)}, and for a slope {largest(True)}"
    )
    return "\n  ".join([line, *map(str, alarms[:5])])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mutants.false_alarms", description=__doc__)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a checkpoint, or the type of a tiny float model"
    )
    parser.add_argument("--dtype", **LIST, help="by default, bf16, fp16 and fp32")
    parser.add_argument("--workload", **LIST, help="by default, short")
    parser.add_argument("--seeds", type=int, default=20, metavar="N")
    parser.add_argument("--engine-arg", **ENGINE_ARG)
    options, has_failed = parser.parse_args(), False
    workloads, arguments = options.workload or [SHORT], dict(options.engine_arg)
    with Engines() as engines, tempfile.TemporaryDirectory() as scratch:
        for model in options.models:
            if is_tiny := model in MODEL_TYPES:
                # Real kernels need heads of a real size.
                tiny_model(model, torch.float32, real_heads=True).save_pretrained(
                    f"{scratch}/{model}"
                )
            checkpoint = open_checkpoint(Path(scratch, model) if is_tiny else model)
            setup = Setup(checkpoint.folder, workloads=workloads, engine_args=arguments)
            for dtype in options.dtype or DTYPES:
                reference = default_reference(checkpoint, DTYPES[dtype])
                findings = findings_of_seeds(engines, reference, setup, options.seeds)
                print(f"{model} in {dtype}: {_summary(findings)}", flush=True)
                has_failed |= not all(each.ok for each in findings)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
