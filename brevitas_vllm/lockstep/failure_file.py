"""One op of a failed comparison, as a safetensors file that `brevitas-vllm replay` runs again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import RefusedError
from ..numerics.bounds import Distance, closest, compare_relative
from ..numerics.slopes import slope_sums

FORMAT_VERSION = 1
_KEY = "brevitas_vllm_failure"
_INPUT = "input."
# The `op` of a failure that needs the model, such as one of the schedule or the sampler.
WHOLE_WORKLOAD = "workload"
_OPS = "linear", "attention", "norm", "activation", "rotary embedding", "all-reduce", WHOLE_WORKLOAD


@dataclass(frozen=True)
class FailedOp:
    op: str
    settings: Mapping[str, Any]  # what is needed to build the op, as JSON
    inputs: Mapping[str, Tensor]
    # These are [rows, features].
    engine_output: Tensor
    expected_output: Tensor
    bound: float  # on the relative error of each row
    element_bounds: Tensor | None = None  # on the error of each element, if the op has these too
    description: str = ""

    def _slope(self, output: Tensor) -> float:
        direction = self.inputs.get(self.settings.get("direction") or "")
        return slope_sums(output, self.expected_output, direction).slope

    def with_slope(self, direction: str | None) -> "FailedOp":
        """For a failed slope. One row is noisy, so the fault is there while half of it is."""
        op = replace(self, settings={**self.settings, "direction": direction})
        return replace(op, settings={**op.settings, "slope": abs(op._slope(op.engine_output)) / 2})

    def compare(self, output: Tensor) -> Distance:
        # A slope leaves out values that are not finite, which fail the comparison of their row.
        if "slope" in self.settings and output.isfinite().all():
            return Distance(abs(self._slope(output)), self.settings["slope"])
        distances = [compare_relative(output, self.expected_output, self.bound)]
        if self.element_bounds is not None:
            errors = (output.double() - self.expected_output.double()).abs()
            distances.append(closest(errors, self.element_bounds))
        return max(distances, key=lambda distance: distance.share)

    def save(self, file: Path) -> None:
        tensors = {f"{_INPUT}{name}": tensor for name, tensor in self.inputs.items()}
        tensors |= {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        fields = {key: vars(self)[key] for key in ("op", "settings", "bound", "description")}
        metadata = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **fields})}
        file.parent.mkdir(parents=True, exist_ok=True)
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, file, metadata)


def load_failure(file: Path) -> FailedOp:
    try:
        with safe_open(file, "pt") as opened:
            fields = json.loads((opened.metadata() or {})[_KEY])
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            cause = f"its format_version is {version!r}. Upgrade brevitas-vllm"
        elif fields["op"] not in _OPS:
            cause = f"it has the unknown op {fields['op']!r}. Upgrade brevitas-vllm"
        else:
            names = [name for name in tensors if name.startswith(_INPUT)]
            inputs = {name.removeprefix(_INPUT): tensors.pop(name) for name in names}
            return FailedOp(inputs=inputs, **tensors, **fields)
    except (OSError, SafetensorError) as error:
        cause = str(error)
    except (KeyError, TypeError, ValueError, AttributeError):
        cause = "it is not a file that `verify` or the suite saved for a failure"
    raise RefusedError(f"Cannot read {file}: {cause}.")
