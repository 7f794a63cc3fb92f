"""Reads a recipe's YAML as people type it, and checks each value against Brevitas' parser."""

import argparse
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import RefusedError
from ..utils.corpus import read_text

# Brevitas' published recipes still use a name that its entry point has dropped.
_RENAMED = {("learned_round", "linear_round"): "identity"}


def _spelled(key: object) -> str:
    """Brevitas' documentation has its settings as options, with dashes."""
    return str(key).removeprefix("--").replace("-", "_")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read 064 as an octal number, and keep only the last of two equal keys."""

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        is_decimal = re.fullmatch(r"[-+]?\d+", node.value)
        return int(node.value) if is_decimal else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := _spelled(key.value)) in lines:
                both = f"lines {lines[name]} and {key.start_mark.line + 1}"
                raise yaml.YAMLError(f"{both} both set {name}. Keep one of them.")
            lines[name] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _checked(action: argparse.Action, value: Any) -> Any:
    """argparse checks none of the defaults, which is what a recipe's values become."""
    takes_list = action.nargs in ("*", "+")
    if isinstance(value, list) and (not takes_list or any(isinstance(v, list) for v in value)):
        if len(value) != 1:
            raise ValueError(f"a sweep over {len(value)} values. Choose one")
        value = value[0]
    if value is None:
        if action.default is None or action.default is False:
            return action.default
        raise ValueError(f"it has no value. Give it one, or remove it to get {action.default}")
    if takes_list:
        return value if isinstance(value, list) else [value]
    if action.nargs == 0 and not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false")
    if callable(action.type):
        value = action.type(str(value))
    value = _RENAMED.get((action.dest, str(value)), value)
    if action.choices and value not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(map(str, action.choices))}")
    return value


def _is_unused_group_size(name: str, written: dict[str, Any]) -> bool:
    """Brevitas' published recipes leave that empty."""
    granularity = written.get(name.replace("group_size", "quant_granularity"))
    return name.endswith("group_size") and "per_group" not in str(granularity)


def read_settings(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    try:
        written = yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        raise RefusedError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(written, dict):
        raise RefusedError(f"{path} holds no settings. It needs lines like `weight_bit_width: 4`.")
    written = {_spelled(key): value for key, value in written.items()}
    actions, settings = {action.dest: action for action in parser._actions}, {}
    for name, value in written.items():
        # Any other key is for Brevitas' trainer, which would get an empty value as the word None.
        action = actions.get(name) or argparse.Action([], name, default="the trainer's default")
        if value is None and _is_unused_group_size(name, written):
            continue
        try:
            settings[name] = _checked(action, value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise RefusedError(f"{path}: {name}: {error}.") from None
    return settings
