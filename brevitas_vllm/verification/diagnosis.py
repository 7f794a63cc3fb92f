"""Saves a workload's first failure as a file that `replay` runs."""

import os
import re
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ..errors import RefusedError
from ..lockstep.failure_file import WHOLE_WORKLOAD, FailedOp, load_failure
from ..lockstep.findings import Finding
from ..reports import pages
from ..utils.user_files import replacing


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


def with_failure_file(finding: Finding, settings: Mapping[str, Any], folder: Path) -> Finding:
    """If the op cannot run alone, the file says how to run its workload again."""
    nothing, own = torch.zeros(0, 0), {"workload": finding.workload, "place": finding.place}
    op = finding.failed_op or FailedOp(WHOLE_WORKLOAD, own, {}, nothing, nothing, 0.0)
    op = replace(op, settings={**settings, **op.settings}, description=str(finding))
    name = re.sub(r"[^\w.]+", "_", finding.site, flags=re.ASCII)
    file = save_failure(op, folder, f"{finding.workload}-{name[-100:]}")
    remark = f"Saved for `brevitas-vllm replay` in {file}"
    return replace(finding, remarks=(*finding.remarks, remark), failed_op=None)
