"""A contract for each name that our source only imports from vLLM."""

from collections import defaultdict

from brevitas_vllm.vllm_compat import Feature
from brevitas_vllm.vllm_compat.contract import Import
from brevitas_vllm.vllm_compat.lint import imported_from_vllm, source_trees

# The feature that each file serves. The first prefix that fits decides.
_FEATURES = {
    "plugin/attention/quantizers": Feature.SERVING,
    "plugin/attention/fp8_cache": Feature.FP8_CACHE,
    "plugin/attention/": Feature.ATTENTION,
    "plugin/experts": Feature.EXPERTS,
    "plugin/kernels/": Feature.VLLM_KERNELS,
    "plugin/lora/": Feature.LORA,
    "plugin/": Feature.SERVING,
    **dict.fromkeys(("engines/", "recorder/", "replayer/"), Feature.ENGINES),
    "evaluation/": Feature.SCORING,
    "reference_platform/draft_models": Feature.REFERENCE_DRAFTS,
    "reference_platform/speculation": Feature.REFERENCE_DRAFTS,
    "reference_platform/experts": Feature.REFERENCE_EXPERTS,
    "reference_platform/latent_attention": Feature.REFERENCE_MLA,
    "reference_platform/loops": Feature.CPU_LOOPS,
    "reference_platform/lora": Feature.REFERENCE_LORA,
    "reference_platform/methods/": Feature.REFERENCE_METHODS,
    "reference_platform/": Feature.REFERENCE_PLATFORM,
}


def importers() -> dict[str, set[Feature]]:
    """For each imported name, the features whose files import it."""
    found = defaultdict(set)
    for file, tree in source_trees().items():
        for _, path in imported_from_vllm(tree):
            found[path].add(next(x for prefix, x in _FEATURES.items() if file.startswith(prefix)))
    return dict(found)


def import_contracts(features: dict[str, set[Feature]], declared: set[str]) -> list[Import]:
    return [Import(min(features[path]), path) for path in sorted(features.keys() - declared)]
