"""Settings files: flat YAML or JSON."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from asyncrl.config.fields import canonical, coerce
from asyncrl.config.q_presets import DERIVED as DERIVED_FOR_Q
from asyncrl.config.q_settings import Q_ALGORITHMS
from asyncrl.config.resolve import SET_BY_THE_ENVS_NAME
from asyncrl.config.settings import Config
from asyncrl.errors import SettingsError

RECORD_KEYS = ("format_version", "auto", "task_source")
"""The entries of a run's config.json that are not settings."""

PLACE_SETTINGS = ("experiment", "train_dir", "restart_behavior")
"""Settings that say where one run lives, and so never carry over from its config.json."""

_DERIVED = (
    *("async_rl", "with_vtrace", "native_vector_env", "target_update_every"),
    *("use_kl_loss", "kl_loss_coeff", "kl_target", *SET_BY_THE_ENVS_NAME),
)
"""Settings that follow from others. Left out of a config.json, they come out the same, or follow a changed flag."""


class _Loader(yaml.SafeLoader):
    """Safe YAML that also reads 1e-4 as a number."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d[\d_]*(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_settings_file(path: Path, algo: str | None = None) -> dict[str, Any]:
    """The typed settings in a file. `algo` is the one that a flag beside it names."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        entries = _json_entries(text) or _yaml_entries(text)
        raw: dict[str, Any] = {}
        for key, value in entries:
            if canonical(key) in raw:
                raise SettingsError(f"{key} is set twice. Keep one.")
            raw[canonical(key)] = value
        if "format_version" in raw:
            auto = raw["auto"] if isinstance(raw.get("auto"), list) else []
            saved = str(raw.get("algo"))
            derived = *_DERIVED, *(DERIVED_FOR_Q if saved in Q_ALGORITHMS else ())
            if (
                algo not in (None, saved) and {algo, saved} & Q_ALGORITHMS.keys()
            ):  # what was chosen suits only the other
                derived = tuple(name for name in auto if name != "seed")
            left_out = *RECORD_KEYS, *PLACE_SETTINGS, *(name for name in derived if name in auto)
            raw = {key: value for key, value in raw.items() if key not in left_out}
            raw.pop("num_envs_per_worker", None)  # num_envs says the same, and also when the shares are uneven
        return coerce(Config, raw)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML or JSON: {error}") from None
    except SettingsError as error:
        raise SettingsError(f"In {path}: {error}") from None


def _json_entries(text: str) -> list[tuple[str, Any]]:
    """The entries of a JSON object, repeats included. None if the text is something else."""
    objects: list[list[tuple[str, Any]]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        objects.append(pairs)
        return dict(pairs)

    try:
        return objects[-1] if isinstance(json.loads(text, object_pairs_hook=keep), dict) else []
    except json.JSONDecodeError:
        return []


def _yaml_entries(text: str) -> list[tuple[str, Any]]:
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError("expected names and values, such as `learning_rate: 1e-4`.")

    def value(node: yaml.Node) -> Any:
        # A scalar stays text, as a flag is, so YAML cannot guess that `experiment: 007` means 7.
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value
        return loader.construct_object(node, deep=True)

    return [(str(key.value), value(node)) for key, node in root.value]
