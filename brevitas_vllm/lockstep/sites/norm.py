"""A norm: transformers' module of the same name, on the engine's input.

The input of a block's norm is the residual stream, and the reference goes on from the engine's. So
no op is judged against a stream that has been carried through earlier blocks.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...models.names import in_block, in_tower, is_norm
from ...numerics.bounds import compare_relative, op_bound
from ..failure_file import FailedOp
from ..findings import Finding
from ..ops import NORM, Actual, Expected, OpErrors
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.precise import outside_precise_mode, set_ops_behind
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import ExpectedAt, Site
from .op_calls import failed_call, norm_input
from .row_wise import RowWiseSite

_SMALL_INPUTS = "small inputs, which show its epsilon"


def _by_unique(paths: Iterable[str], pattern: str) -> dict[tuple[str, ...], str]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for path in paths:
        if found := re.search(pattern, f".{path}"):
            groups.setdefault(found.groups(), []).append(path)
    return {key: own[0] for key, own in groups.items() if len(own) == 1}


def _pairs(names: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """The reference's path for each of the engine's norms. vLLM keeps most of their names."""
    pairs, names, paths = dict[str, str](), set(names), set(paths)
    # In a block, by the whole path and then by its end. Outside, by its end, or as the only one.
    for pattern in r"\.(\d+)\.(.*)", r"\.(\d+)\b.*\.(\w+)$", r"^\D*\.(\w+)$", r"^\D*$":
        ours = _by_unique(paths - set(pairs.values()), pattern)
        theirs = _by_unique(names - pairs.keys(), pattern)
        pairs |= {theirs[key]: ours[key] for key in theirs.keys() & ours.keys()}
    return pairs


def _keeps_residual_stream(reference: Reference) -> bool:
    """In float16, vLLM divides the stream by the experts' factor, so that it does not overflow."""
    factor = getattr(reference.model.config.get_text_config(), "routed_scaling_factor", None)
    return reference.model.dtype != torch.float16 or factor in (None, 1)


def _epsilon(attributes: Mapping[str, Any]) -> float | None:
    epsilon: float | None = attributes.get("variance_epsilon", attributes.get("eps"))
    return epsilon


class NormSite(RowWiseSite):
    kind, op = "norm", NORM

    def __init__(self, name: str, path: str, reference: Reference, run: EngineRun) -> None:
        super().__init__(name, run, required=False)
        self._path, self._is_wired = path, _keeps_residual_stream(reference)
        # The reference in the engine's dtype and then in the wide one, if it calls the norm alike.
        self._models: list[ReferenceRunner] = []

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        modules = reference.model.named_modules()
        paths = (path for path, module in modules if is_norm(module) and not in_tower(path))
        numbered = {
            re.sub(r"(?<![^.])\d+(?![^.])", str(block), path, count=1): path
            for path in paths
            if (block := reference.engine_block(path)) is not None or not in_block(path)
        }
        pairs = _pairs(run.ops_of_kind(NORM.name), numbered)
        return (cls(name, numbered[path], reference, run) for name, path in pairs.items())

    @property
    def _width(self) -> int:
        return int(next(iter(self.first_calls.values())).settings["width"])

    def _with_engine_rows(self, own: Tensor, rows: Tensor, tensor_of: Any) -> Tensor:
        known = self.is_recorded[rows].nonzero()[:, 0]
        values = self.gather(rows[known], min(self.first_calls), tensor_of)
        own[torch.unravel_index(known, own.shape[:-1])] = values.to(own.dtype)
        return set_ops_behind(own)

    def attach(self, reference: ReferencePass) -> None:
        def is_by_token(x: Tensor) -> bool:
            """A norm of each head is laid out in many ways, so it stays part of the next op too."""
            size = next(iter(self.first_calls.values())).output.shape[1]
            has_rows = x.numel() == len(reference.batch.rows) * size and size == x.shape[-1]
            return has_rows and self._is_wired

        def forward(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if len(args) == 1 and not kwargs else None
            is_flat = all(each.ndim == 1 for each in module.parameters())
            if x is None or x.shape[-1] != self._width or not (is_flat and reference.is_running):
                return compute(*args, **kwargs)
            self._models += [reference.model] * (reference.model not in self._models)
            if not is_by_token(x):
                return compute(x)
            reference.offer(self.name, x.flatten(0, -2))
            use_engine = outside_precise_mode(self._with_engine_rows)
            # This is done in place, because the block holds the same tensor as its residual.
            use_engine(x, reference.batch.rows, norm_input)
            # A row that was not kept has a value only inside attention, which needs them all.
            is_needed = not self.is_recorded[reference.batch.rows].all() and x.sum().isfinite()
            output = (
                compute(x) if is_needed else x.new_full(x.shape, torch.nan, dtype=reference.dtype)
            )
            return use_engine(output, reference.batch.rows, lambda call: call.output)

        module = reference.model.model.get_submodule(self._path)
        compute, module.forward = module.forward, forward

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        return (
            ((rank,), self.gather(rows, rank, norm_input), slice(None)) for rank in self.first_calls
        )

    def _computed(self, model: ReferenceRunner, x: Tensor) -> Tensor:
        module: nn.Module = model.model.get_submodule(self._path)
        with model.running(lambda _, x: x):
            return module(x.to(model.dtype).view(-1, self._width)).view(x.shape)  # type: ignore[no-any-return]

    def _compare_output(self, rank: int) -> Iterator[Finding]:
        rows, (rounded, precise) = self.is_recorded.nonzero()[:, 0], self._models
        x, output = (self.gather(rows, rank, of) for of in (norm_input, lambda call: call.output))
        errors = OpErrors(rounded.dtype)
        errors.add(
            Expected(rows, self._computed(precise, x), frozenset([NORM])),
            self._computed(rounded, x),
            [((rank,), output, slice(None))],
            self.in_slope(rows),
        )
        for measured in errors.compare(self.run.position_of):
            yield self.finding("output", *measured)

    def _compare_probe(self, rank: int, probes: Mapping[str, Any]) -> Iterator[Finding]:
        """Far into a model the residual stream is so large that no epsilon changes a bit."""
        if self.name in probes:
            (x, output), (rounded, precise) = probes[self.name], self._models
            bound = op_bound(NORM.roundings or 0, rounded.dtype, self._width)
            distance = compare_relative(output, self._computed(precise, x), float(bound))
            yield self.finding_of_no_token("output", _SMALL_INPUTS, 0, [rank], distance)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        yield from self.compare_op("input")
        yield from self.compare_wiring(model.served)
        for rank in self.first_calls if self._models else ():
            yield from self._compare_output(rank)
            yield from self._compare_probe(rank, self.run.recordings[rank].probes)
        yield from super().compare(model)

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        rank, (rounded, precise) = finding.ranks[0], self._models or (None, None)
        if finding.stage != "output" or not (rounded and precise):
            return None
        module = rounded.model.get_submodule(self._path)
        # A wrong epsilon is the fault of vLLM's model, and a file would keep it after any fix.
        if _epsilon(vars(module)) not in (None, _epsilon(self.first_calls[rank].settings)):
            return None
        weights = dict(module.named_parameters())
        if finding.measure == _SMALL_INPUTS:
            x, output = self.run.recordings[rank].probes[self.name]
            settings = {**self.first_calls[rank].settings, "step_size": len(x)}
            op: FailedOp | None = FailedOp(
                NORM.name, settings, {"0": x}, output, self._computed(precise, x), 0.0
            )
        elif finding.token:
            x = self.gather(torch.tensor([finding.token.row]), rank, norm_input)
            op = failed_call(self.run, self.name, finding, self._computed(precise, x))
        else:
            op = None
        can_be_built = op and op.settings["class"] and "weight" in weights
        return replace(op, inputs={**op.inputs, **weights}) if op and can_be_built else None
