"""The one patch of `Attention.__init__`, which the plugin, the recorder and `replay` share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .contracts.attention import BUILD_ATTENTION
from .introspection import parameters_of, written_parameters

# Builds an `Attention` from its arguments by name.
Build = Callable[[Any, Mapping[str, Any]], None]
# Is given the next step of the building, the layer and its arguments.
AttentionHook = Callable[[Build, Any, Mapping[str, Any]], None]
_hooks: list[AttentionHook] = []


def _build_with_hooks(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    build: Build = lambda layer, arguments: original(layer, **arguments)  # noqa: E731
    for hook in _hooks:
        build = partial(hook, build)
    if (parameters := parameters_of(original)) is None:
        names = written_parameters(BUILD_ATTENTION.owner(), BUILD_ATTENTION.name)
    else:
        names = [each.name for each in parameters[1:]]
    build(layer, dict(zip(names, args, strict=False)) | kwargs)


def add_attention_hook(hook: AttentionHook) -> None:
    """It holds for each layer that is built from now on. The latest hook runs first."""
    BUILD_ATTENTION.wrap(_build_with_hooks)
    if hook not in _hooks:
        _hooks.append(hook)
