"""vLLM's LoRA layers on quantized ones, against peft. A case's other tests run with them too."""

from brevitas_vllm.lockstep.workloads import SHORT
from brevitas_vllm.models.names import expands_latents

from .assertions import check_findings
from .test_lockstep import layers_that_ran


def test_adapters(request, engine_cache, case):
    """Each linear layer was compared after its adapters, in batches that mix them with the base."""
    outcome = engine_cache.run(case).outcome
    reference, run = outcome.reference, outcome.runs[SHORT]
    check_findings(request.node, outcome.findings, layers_that_ran(outcome))

    linear = {name for name, layer in reference.layers.items() if layer.kind == "linear"}
    linear -= set(filter(expands_latents, linear))  # MLA does not call this layer on each token.
    adapters = {f"the adapter {each.request.folder}" for each in reference.adapters}
    compared = {finding.site for finding in outcome.findings if finding.stage == "adapter"}
    assert compared == linear & layers_that_ran(outcome) | adapters
    assert len(adapters) == (0 if case.lora == "unused" else 2)
    assert max(len(run.adapter_of[rows].unique()) for rows in run.rows) == len(adapters) + 1
