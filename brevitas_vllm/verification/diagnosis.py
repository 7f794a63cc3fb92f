"""From a workload's first failure to the op that causes it, and to a file that `replay` runs."""

import os
import re
import tempfile
import uuid
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch

from ..checkpoint.dtypes import dtype_name
from ..engines.job import Job, JobResult
from ..engines.pool import Engines
from ..errors import EngineError, RefusedError
from ..lockstep.compare import find_sites
from ..lockstep.failure_file import FailedOp, load_failure
from ..lockstep.findings import Finding
from ..lockstep.ops import find_failed_op
from ..lockstep.reference import Reference
from ..reports import pages
from ..utils.user_files import replacing

_EAGER = {"enforce_eager": True, "compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}}
_UNSEEN = (
    "what is no op of its own: a residual, a layer without a site, MLA or the model's own code"
)


def failures_folder(report: Path | None) -> Path:
    """It is made only if something fails."""
    temporary = Path(tempfile.gettempdir(), f"brevitas-vllm-failures-{uuid.uuid4().hex[:8]}")
    return report / pages.FAILURES if report else temporary


def _is_users(file: Path) -> bool:
    try:
        load_failure(file)
    except RefusedError:
        return os.path.lexists(file)
    return False


def save_failure(op: FailedOp, folder: Path, name: str) -> Path:
    """It replaces an earlier run's file of that name, but never one of the user's."""
    files = (folder / f"{name}{f'-{number}' * (number > 1)}.safetensors" for number in count(1))
    file = next(file for file in files if not _is_users(file))
    with replacing(file) as partial:
        op.save(partial)
    return file


def _ends_a_segment(finding: Finding) -> bool:
    is_input = finding.stage == "input" and finding.measure == "relative"
    return is_input or (finding.kind, finding.stage) == ("logits", "output")


def _op_by_op(
    engines: Engines, job: Job, result: JobResult, reference: Reference, finding: Finding
) -> tuple[FailedOp | None, str]:
    """The op that fails on its own, if one does, and what was found in words."""
    workloads = {finding.workload: job.workloads[finding.workload]}
    arguments = {**job.engine_args, **_EAGER}
    engines.progress(f"Running the segment before {finding.site} again, op by op")
    again = replace(job, workloads=workloads, engine_args=arguments, ops_in_step=finding.step)
    try:
        run = engines.run(again).runs[finding.workload]
    except (EngineError, RefusedError) as error:
        return None, f"It could not be run again op by op: {' '.join(str(error).split())[:300]}"
    # With drafts, the number of steps depends on the tokens, which can differ from run to run.
    op, passed = find_failed_op(reference, run, finding) if finding.step in run.steps else (None, 0)
    if op:
        return op, f"Op by op, the cause is {op.description}. "
    suspect = f"the compiled code, or {_UNSEEN}" if result.facts.compiled else _UNSEEN
    return None, f"Run eagerly, {passed} ops of its segment pass one by one, so suspect {suspect}"


def diagnosed(
    engines: Engines, job: Job, result: JobResult, reference: Reference, finding: Finding, to: Path
) -> Finding:
    """The finding with its diagnosis. The op's file is saved in the folder `to`."""
    if finding.stage == "call":
        return finding
    words = ""
    if _ends_a_segment(finding):
        op, words = _op_by_op(engines, job, result, reference, finding)
    else:
        sites = find_sites(reference, result.runs[finding.workload], torch.device("cpu"))
        with torch.no_grad():
            op = next(site for site in sites if site.name == finding.site).failed_op(finding)
    if op is None:
        return replace(finding, diagnosis=words)
    settings = {"dtype": dtype_name(reference.model.dtype), "block_size": result.facts.block_size}
    name = re.sub(r"[^\w.]+", "_", finding.site, flags=re.ASCII)
    description = f"{finding}. {words}".strip(" .")
    op = replace(op, settings={**op.settings, **settings}, description=description)
    file = save_failure(op, to, f"{finding.workload}-{name[-100:]}")
    return replace(finding, diagnosis=f"{words}Saved for `brevitas-vllm replay` in {file}")
