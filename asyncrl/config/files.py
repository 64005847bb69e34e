"""Settings files: flat YAML 1.2 or JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.config.fields import canonical, coerce
from asyncrl.config.given import Given
from asyncrl.config.resume import automatic_in, kept_for_new_run
from asyncrl.config.rllib_files import is_experiment_file, is_flat_config
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin, require_registered

_MAX_BYTES, _MAX_VALUES = 1 << 20, 100_000


class _Constructor(SafeConstructor):
    """YAML 1.2's core schema has no dates, and `=` is text there."""


for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_yaml_str)


def read_settings_file(path: Path, flags: Mapping[str, Any] = {}) -> Given:
    """The typed settings in a file. `flags` are the command's other flags. A run's config.json imports no plugin."""
    with open_settings_file(path) as entries:
        if is_experiment_file(entries):
            raise SettingsError(f"these are RLlib's experiments. Run `asyncrl sweep {path}`.")
        if is_flat_config(entries):
            algo = flags.get("algo", "ALGO")
            raise SettingsError(f"this is an RLlib trial's config. Run `asyncrl sweep {path} --algo {algo}`.")
        raw = by_canonical_name(entries)
        if "format_version" in raw:
            require_registered(raw | dict(flags) | {"plugin": raw.pop("plugin", None)}, ALGORITHMS)
            settings = coerce(Config, kept_for_new_run(raw, flags))
            return Given(settings, recorded=settings, from_file=settings, was_auto=automatic_in(raw))
        if "plugin" not in flags:
            load_plugin(raw)
        settings = coerce(Config, raw)
        return Given(settings, from_file=settings)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings. An override also drops the base's alternative setting, such as seeds for seed."""
    pairs = [("num_envs", "num_envs_per_worker"), ("seed", "seeds"), ("eval_episodes", "eval_frames")]
    if isinstance(overrides.get("lr_schedule", base.get("lr_schedule")), list | tuple):
        pairs.append(("learning_rate", "lr_schedule"))
    outdated = {other for pair in pairs for name, other in (pair, pair[::-1]) if overrides.get(name) is not None}
    return {name: value for name, value in base.items() if name not in outdated} | dict(overrides)


def by_canonical_name(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    raw: dict[str, Any] = {}
    for key, value in entries:
        if canonical(key := str(key)) in raw:
            raise SettingsError(f"{key} is set twice. Keep one.")
        raw[canonical(key)] = value
    return raw


@contextmanager
def open_settings_file(path: Path) -> Iterator[list[tuple[str, Any]]]:
    """Yield the file's entries. A ValueError raised in the block is reported as an error in the file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SettingsError("there is over 1 MiB, which is too much for a settings file. Check the path.")
        text = data.decode(json.detect_encoding(data))
        yield _json_entries(text) or _yaml_entries(text)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML or JSON: {error}") from None
    except RecursionError:
        raise SettingsError(f"{path} is nested too deeply to be a settings file.") from None
    except ValueError as error:  # a SettingsError, or a value that YAML failed to parse as a number
        raise SettingsError(f"In {path}: {error}") from None


def _refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise SettingsError(f"{key} is set twice. Keep one.")
        seen.add(key)


def _json_entries(text: str) -> list[tuple[str, Any]]:
    """The entries of a JSON object. Empty if the text is anything else."""

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=checked)
    except json.JSONDecodeError:
        return []
    return list(value.items()) if isinstance(value, dict) else []


def _yaml_entries(text: str) -> list[tuple[str, Any]]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    root = yaml.compose(text)
    if root is None:
        return []
    if not isinstance(root, MappingNode):
        raise SettingsError("expected names and values, such as `learning_rate: 1e-4`.")

    def value(key: Node, node: Node) -> Any:
        if not isinstance(key, ScalarNode):
            raise SettingsError(f"line {key.start_mark.line + 1} does not start with a setting's name.")
        _check_nested(key.value, node)
        for name, _ in node.value if key.value == "variants" and isinstance(node, MappingNode) else ():
            if isinstance(name, ScalarNode):
                name.tag = "tag:yaml.org,2002:str"  # `007` is a name, not a number
        # A scalar stays text, as a flag is, so YAML cannot guess that `experiment: 007` means 7.
        if isinstance(node, ScalarNode) and node.tag != "tag:yaml.org,2002:null":
            return node.value
        return yaml.constructor.construct_object(node, deep=True)

    return [(key.value, value(key, node)) for key, node in root.value]


def _check_nested(name: str, node: Node) -> None:
    nodes = [node]
    for node in nodes:
        if len(nodes) > _MAX_VALUES:  # aliases of aliases can make a few lines into billions
            raise SettingsError(f"{name} holds more than {_MAX_VALUES:,} values. Make it smaller.")
        if isinstance(node, MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, ScalarNode)]
            for tag in {key.tag for key in keys}:  # 1 and "1" are two keys
                _refuse_repeats(f"{name}: {key.value}" for key in keys if key.tag == tag)
            nodes += [part for pair in node.value for part in pair]
        elif isinstance(node, SequenceNode):
            nodes += node.value
