"""Which model types there are to sweep, and under which versions."""

from importlib.metadata import version

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from brevitas_vllm.engines.engine_server import find_platform


def survey() -> tuple[dict[str, str], list[str]]:
    """The setting and the types. It imports vLLM and chooses a platform for this process."""
    setting = {name: version(name) for name in ("vllm", "transformers", "brevitas")}
    setting["platform"] = find_platform().name
    # vLLM must not be used before its platform is chosen.
    from vllm import ModelRegistry

    known = set(ModelRegistry.get_supported_archs())
    types = [name for name, model in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if model in known]
    # An alias has the config class of another type.
    return setting, sorted(name for name in types if CONFIG_MAPPING[name].model_type == name)
