"""Expands a sweep file into its trials."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.context import Settings
from asyncrl.config.fields import coerce, parse_int
from asyncrl.config.files import by_canonical_name, merge_settings, open_settings_file
from asyncrl.config.resume import LOCATION_SETTINGS
from asyncrl.config.settings import Config
from asyncrl.core import log
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin
from asyncrl.experiments.sweeps import rllib

_MAX_TRIALS = 10_000
_GRID, _MAX_NAME_BYTES = "grid_search", 100
_TOO_MANY = f"there are more than {_MAX_TRIALS:,} trials. Search fewer values."


@dataclass(frozen=True)
class Trial:
    name: str
    """The trial's folder name, made of its variant, values and seed, so that it is stable as the grid grows."""
    settings: Settings
    translated: frozenset[str] = frozenset()
    """The settings that come from another library's file."""


@dataclass(frozen=True)
class Sweep:
    location: Settings
    """`train_dir` and `experiment`, where they are given."""
    trials: list[Trial]
    notes: list[str]


def read_sweep(path: Path, flags: Settings) -> Sweep:
    """`flags` are typed settings, which override the file's in every trial."""
    with log.captured() as notes, open_settings_file(path) as entries:
        if not entries:
            raise SettingsError("there are no settings. Begin with a line such as `env: CartPole-v1`.")
        if rllib.is_rllib_file(entries):
            location: Settings = {}
            variants, translate = rllib.variants(entries, flags), rllib.translate
        else:
            base = by_canonical_name(entries)
            location = coerce(Config, {name: base.pop(name) for name in LOCATION_SETTINGS if name in base})
            variants, translate = _variants(base), lambda experiment: experiment
        trial_flags = {name: value for name, value in flags.items() if name not in LOCATION_SETTINGS}
        trials = []
        for variant, raw in variants.items():
            trials += _trials(variant, raw, translate, trial_flags)
            if len(trials) > _MAX_TRIALS:
                raise SettingsError(_TOO_MANY)
        for name, count in Counter(trial.name.lower() for trial in trials).items():
            if count > 1:
                raise SettingsError(f"{count} trials would be {name}. List each value, seed and variant once.")
    location |= {name: value for name, value in flags.items() if name in LOCATION_SETTINGS}
    if location.pop("restart_behavior", "resume") != "resume":
        raise SettingsError("A sweep always resumes. To start again, give another --experiment.")
    return Sweep(location, trials, list(dict.fromkeys(notes)))


def _variants(base: Settings) -> dict[str | None, Settings]:
    variants = base.pop("variants", None)
    if variants is None:
        return {None: base}
    if not (variants and isinstance(variants, dict) and all(isinstance(x or {}, dict) for x in variants.values())):
        raise SettingsError("variants must map names to settings, as in `variants: {base: {}, lstm: {use_rnn: true}}`.")
    found: dict[str | None, Settings] = {}
    for name, changes in variants.items():
        changes = by_canonical_name((changes or {}).items())
        if misplaced := changes.keys() & {*LOCATION_SETTINGS, "variants"}:
            raise SettingsError(f"the variant {name} sets {min(misplaced)}, which is the whole sweep's. Move it out.")
        found[name] = merge_settings(base, changes)
    return found


def _trials(
    variant: str | None, raw: Settings, translate: Callable[[Settings], Settings], flags: Settings
) -> list[Trial]:
    raw = {name: value for name, value in raw.items() if name not in flags}  # a flag also replaces a grid search
    if "seed" in raw and "seeds" in raw:
        raise SettingsError("seed and seeds are both set. Keep one.")
    seeds, trials = _seeds(raw.pop("seeds", None)), []
    axes = dict(_axes(raw, ()))
    if math.prod(map(len, axes.values())) * len(seeds) > _MAX_TRIALS:
        raise SettingsError(_TOO_MANY)
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        entries = _substitute(raw, (), point)
        load_plugin(flat := translate(entries))
        translated = frozenset(() if flat is entries else flat.keys() - flags.keys())
        settings = merge_settings(coerce(Config, flat), flags) | ({} if variant is None else {"variant": variant})
        searched = [f"{path[-1]}={_text(value)}" for path, value in point.items() if path[-1] != "seed"]
        for seed in [settings["seed"]] if isinstance(settings.get("seed"), int) else seeds:
            words = *([] if variant is None else [variant]), *searched, f"seed={seed}"
            trials.append(Trial(_folder_name(",".join(words)), settings | {"seed": seed}, translated))
    return trials


def _seeds(value: Any) -> list[int]:
    try:
        seeds = (
            value if isinstance(value, list) else range(min(parse_int(1 if value is None else value), _MAX_TRIALS + 1))
        )
        if found := [coerce(Config, {"seed": parse_int(seed)})["seed"] for seed in seeds]:
            return found
    except ValueError:
        pass
    raise SettingsError("seeds must be a count, such as 3, or a list, such as [0, 1, 2].")


def _axes(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    if isinstance(value, dict) and _GRID in value:
        if not (path and len(value) == 1 and isinstance(value[_GRID], list) and value[_GRID]):
            example = f"{path[-1] if path else 'gamma'}: {{{_GRID}: [A, B]}}"
            raise SettingsError(f"{_GRID} stands alone under a setting and lists its values, as in `{example}`.")
        yield path, value[_GRID]
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _axes(inner, (*path, key))


def _substitute(value: Any, path: tuple[str, ...], point: Mapping[tuple[str, ...], Any]) -> Any:
    if path in point:
        return point[path]
    return {key: _substitute(x, (*path, key), point) for key, x in value.items()} if isinstance(value, dict) else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=("_", "_")).strip("[]")


def _folder_name(text: str) -> str:
    """A safe folder name. If characters are replaced or cut, a checksum keeps names distinct."""
    safe = re.sub(r"^[.-]|[^\w=,.+-]", "_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
