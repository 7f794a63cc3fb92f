"""The engine against the live Brevitas forward, through prefill and decode."""

import pytest
from brevitas.export.inference.manager import InferenceManager

from brevitas_vllm.format.reader import Checkpoint
from brevitas_vllm.lockstep.findings import LOGITS

from .cases import HANDLERS
from .lab import layers_handled_by


def hold(outcome, layers):
    """Fail unless each of these layers was compared, and stayed within its bounds."""
    # A broken recording leaves nothing to compare, whichever layer it was noticed at.
    findings = [f for f in outcome.findings if f.layer in layers or f.stage == "call"]
    if failures := [str(finding) for finding in findings if not finding.ok]:
        more = [f"and {len(failures) - 8} more"] if len(failures) > 8 else []
        pytest.fail("\n".join([*failures[:8], *more]), pytrace=False)
    assert layers
    assert {finding.layer for finding in findings if finding.stage == "output"} == set(layers)


def test_control(lab, case):
    """The same architecture with no quantization, so a failure here is not the plugin's."""
    hold(lab.outcome(case, quantized=False), {LOGITS})


@pytest.mark.parametrize("handler", HANDLERS)
def test_handler(lab, case, handler):
    outcome = lab.outcome(case)
    model = lab.subject(case.architecture, case.dtype, True).model
    hold(outcome, layers_handled_by(model, HANDLERS[handler]))


def test_logits(lab, case):
    hold(lab.outcome(case), {LOGITS})


def test_mixed_batches(lab, case):
    """The comparisons above covered prefill, decode, and batches with both."""
    steps = lab.outcome(case).recordings[0].steps
    assert len(lab.outcome(case).recordings) == case.tp
    assert steps[0].positions.count(0) > 1
    assert any(len(step.tokens) == len(step.logits) > 1 for step in steps)
    assert any(
        0 not in step.positions[:1] and len(step.tokens) > len(step.logits) for step in steps
    )


def test_packed_weights(lab, case):
    """No rank holds more than the packed checkpoint, so none keeps a decoded copy."""
    checkpoint = Checkpoint(lab.subject(case.architecture, case.dtype, True).folder)
    stored = sum(
        tensor.nbytes
        for name in checkpoint.layers
        for tensor in checkpoint.linear(name).tensors.values()
    )
    for recording in lab.outcome(case).recordings:
        assert stored / case.tp / 2 < recording.weight_bytes <= 1.05 * stored


def test_every_handler_of_brevitas_has_cases():
    assert {handler.__name__ for handler in InferenceManager.handlers} == set(HANDLERS.values())
