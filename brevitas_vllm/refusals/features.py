"""The refusals of vLLM's own features, such as a load format or a level of sleep."""

from .refusal import Refusal, When

_LOAD: tuple[When, ...] = ("load",)

FEATURES = {
    "load-format": Refusal(
        "A load format other than vLLM's default or `dummy`",
        "the load format {load_format!r} would not notice a missing tensor",
        "Use the default one",
        _LOAD,
    ),
    "reload": Refusal(
        "Replacing the weights of a running engine",
        "Brevitas weights cannot be replaced in a running engine",
        "Start a new engine",
        _LOAD,
    ),
    "deep-sleep": Refusal(
        "Sleep level 2",
        "it discards weights, which cannot be loaded again into a running engine",
        "Wake the engine, which vLLM has paused, and use level 1, which keeps them on the host",
        _LOAD,
    ),
    "engine-offload": Refusal(
        "Offloading weights with `--cpu-offload-gb` or `--offload-group-size`",
        "vLLM cannot offload packed weights, so they would all stay on the device",
        "Leave the option out; if the model does not fit, use more devices or fewer bits",
        _LOAD,
    ),
}
