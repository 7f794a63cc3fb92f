"""vLLM's own quantization methods, against the libraries that define their formats."""

from brevitas_vllm.lockstep.sites.experts import experts_site
from brevitas_vllm.lockstep.sites.logits import LOGITS
from brevitas_vllm_fixtures.methods import METHOD_FORMATS

from .assertions import check_findings


def test_method(request, engine_cache, case):
    """Every quantized layer was compared by itself, and so were the experts."""
    outcome = engine_cache.method(case)
    needed = {*outcome.reference.layers, experts_site(1), LOGITS}
    check_findings(request.node, outcome.findings, needed)
    # Another platform's kernels may avoid a departure.
    if engine_cache.engines.platform.name == "ReferencePlatform":
        found = {name for each in outcome.findings for name in each.departures}
        assert found == set(METHOD_FORMATS[case.architecture].departures)
