"""Reads a sweep file, as the trials of a grid or the space of a search."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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
from asyncrl.experiments.sweeps.space import CHOICE, GRID, Dimension, KeyPath, searched, substitute

logger = logging.getLogger(__name__)

_MAX_TRIALS = 10_000
_MAX_NAME_BYTES = 100
_TOO_MANY = f"there are more than {_MAX_TRIALS:,} trials. Search fewer values."


@dataclass(frozen=True)
class Trial:
    name: str
    """The trial's folder name, made of its variant, values and seed, so that it is stable as the grid grows."""
    settings: Settings
    translated: frozenset[str] = frozenset()
    """The settings that come from another library's file."""


@dataclass(frozen=True)
class Template:
    """One variant of a sweep file, whose searched values have yet to be filled in."""

    entries: Settings
    translate: Callable[[Settings], Settings]
    flags: Settings
    seeds: list[int]

    def trials(self, point: Mapping[KeyPath, Any], words: list[str], variant: str | None) -> list[Trial]:
        """A trial for each seed. `words` begin their names."""
        entries = substitute(self.entries, point)
        load_plugin(flat := self.translate(entries))
        translated = frozenset(() if flat is entries else flat.keys() - self.flags.keys())
        settings = merge_settings(coerce(Config, flat), self.flags) | ({} if variant is None else {"variant": variant})
        seeds = [settings["seed"]] if isinstance(settings.get("seed"), int) else self.seeds
        return [
            Trial(_folder_name(",".join([*words, f"seed={seed}"])), settings | {"seed": seed}, translated)
            for seed in seeds
        ]


@dataclass(frozen=True)
class SearchSpace:
    template: Template
    dimensions: list[Dimension]
    budget: int
    """The number of trials."""

    def max_parallel(self, requested: int | None) -> int:
        """The most runs at a time. By default a quarter of the trials, so that most learn from earlier ones."""
        return (self.budget if requested else min(max(self.budget // 4, 2), self.budget)) * len(self.template.seeds)

    def trials(self, coordinates: Mapping[str, float], name: str, min_seeds: int = 1) -> list[Trial]:
        """A run for each of the file's seeds, and for as many of the next ones as `min_seeds` needs."""
        point = {each.path: each.value_at(coordinates[each.name]) for each in self.dimensions}
        trials = self.template.trials(point, [name], name)
        first_new = max(x.settings["seed"] for x in trials) + 1
        for seed in range(first_new, first_new + min_seeds - len(trials)):
            trials.append(replace(trials[0], name=f"{name},seed={seed}", settings=trials[0].settings | {"seed": seed}))
        # Trials that stopped at one score could not be told apart.
        return [replace(x, settings={k: v for k, v in x.settings.items() if k != "stop_at_score"}) for x in trials]


@dataclass(frozen=True)
class Sweep:
    """A grid, which has `trials`, or a `search`."""

    location: Settings
    """`train_dir` and `experiment`, where they are given."""
    trials: list[Trial]
    notes: list[str]
    search: SearchSpace | None


def read_sweep(path: Path, flags: Settings, budget: int | None = None) -> Sweep:
    """`flags` are typed settings, which override the file's in every trial. `budget` overrides its `trials`."""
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
        templates = {variant: _template(raw, translate, trial_flags) for variant, raw in variants.items()}
        counts = [raw["trials"] for raw in variants.values() if "trials" in raw]
        search = _search(list(templates.values()), budget or next(iter(counts), None))
        trials = [] if search else _grid(templates)
    location |= {name: value for name, value in flags.items() if name in LOCATION_SETTINGS}
    if location.pop("restart_behavior", "resume") != "resume":
        raise SettingsError("A sweep always resumes. To start again, give another --experiment.")
    return Sweep(location, trials, list(dict.fromkeys(notes)), search)


def _variants(base: Settings) -> dict[str | None, Settings]:
    variants = base.pop("variants", None)
    if variants is None:
        return {None: base}
    if not (variants and isinstance(variants, dict) and all(isinstance(x or {}, dict) for x in variants.values())):
        raise SettingsError("variants must map names to settings, as in `variants: {base: {}, lstm: {use_rnn: true}}`.")
    found: dict[str | None, Settings] = {}
    for name, changes in variants.items():
        changes = by_canonical_name((changes or {}).items())
        if misplaced := changes.keys() & {*LOCATION_SETTINGS, "variants", "trials"}:
            raise SettingsError(f"the variant {name} sets {min(misplaced)}, which is the whole sweep's. Move it out.")
        found[name] = merge_settings(base, changes)
    return found


def _template(raw: Settings, translate: Callable[[Settings], Settings], flags: Settings) -> Template:
    # A flag also replaces a grid or a range.
    raw = {name: value for name, value in raw.items() if name not in flags and name != "trials"}
    if "seed" in raw and "seeds" in raw:
        raise SettingsError("seed and seeds are both set. Keep one.")
    seeds = _seeds(raw.pop("seeds", None))
    return Template(raw, translate, flags, seeds)


def _grid(templates: Mapping[str | None, Template]) -> list[Trial]:
    trials: list[Trial] = []
    for variant, template in templates.items():
        axes = {each.path: each.values for each in searched(template.entries)}
        if len(trials) + math.prod(map(len, axes.values())) * len(template.seeds) > _MAX_TRIALS:
            raise SettingsError(_TOO_MANY)
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            words = [f"{path[-1]}={_text(value)}" for path, value in point.items() if path[-1] != "seed"]
            trials += template.trials(point, words if variant is None else [variant, *words], variant)
    for name, count in Counter(trial.name.lower() for trial in trials).items():
        if count > 1:
            raise SettingsError(f"{count} trials would be {name}. List each value, seed and variant once.")
    return trials


def _search(templates: list[Template], budget: Any) -> SearchSpace | None:
    """None if the file is a grid."""
    dimensions = [each for template in templates for each in searched(template.entries)]
    if all(each.kind == GRID for each in dimensions):
        if budget is not None:
            raise SettingsError(
                "trials is for a search, and nothing is left to search. Give a setting a range, "
                "as in `learning_rate: {loguniform: [1e-4, 1e-2]}`, or leave out trials."
            )
        return None
    if grid := next((each for each in dimensions if each.kind == GRID), None):
        raise SettingsError(f"a search cannot hold a grid. Give {grid.name} a {CHOICE} in place of {GRID}.")
    if len(templates) > 1:
        raise SettingsError(f"a search cannot have several variants. Give each its own file, or use {CHOICE}.")
    try:
        count = parse_int(budget)
    except ValueError:
        count = 0
    if not 1 <= count <= _MAX_TRIALS:
        raise SettingsError(f"a search needs a number of trials from 1 to {_MAX_TRIALS:,}. Write `trials: 20`.")
    [template] = templates
    start = {each.path: each.value_at(each.extremes()[0]) for each in dimensions}
    if template.trials(start, [], None)[0].settings.get("stop_at_score") is not None:
        logger.info("A search compares its trials at their limit, so it leaves out the score to stop at.")
    for each in dimensions:
        for coordinate in each.extremes():
            template.trials(start | {each.path: each.value_at(coordinate)}, [], None)
    return SearchSpace(template, [_with_type(each, template, start) for each in dimensions], count)


def _with_type(dimension: Dimension, template: Template, start: Mapping[KeyPath, Any]) -> Dimension:
    """A range is of whole numbers if its setting takes its ends, and refuses a fraction between them."""
    if dimension.kind == CHOICE:
        return dimension
    low, high = dimension.values
    try:
        template.trials({**start, dimension.path: low + min((high - low) / 2, 0.5)}, [], None)
    except SettingsError:
        return replace(dimension, values=[int(low), int(high)], whole=True)
    return dimension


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


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=("_", "_")).strip("[]")


def _folder_name(text: str) -> str:
    """A safe folder name. If characters are replaced or cut, a checksum keeps names distinct."""
    safe = re.sub(r"^[.-]|[^\w=,.+-]", "_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
