"""Names runs by the settings that set them apart from other runs of their env."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from asyncrl.config.env_settings import EvalSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import RunSettings, SampleFactorySettings
from asyncrl.core.errors import listed
from asyncrl.experiments.reports.reading import RunData

_IGNORED = {*settings_of(RunSettings), *settings_of(EvalSettings), *settings_of(SampleFactorySettings), "info_keys"}
_IGNORED -= {"algo_kwargs", "env_kwargs", "preset", "init_from"}
_IGNORED |= {"num_envs_per_worker", "save_replay_every_sec"}

_Key = tuple[str, str | None]
"""A setting, and the entry in it if it is a dict."""


def label_runs(runs: list[RunData]) -> dict[Path, str]:
    """Each run's variant, its algorithm if that differs, and the differing settings that it was given.

    An automatic value is left out, since it follows from the other settings or the machine. But a run shares the label
    of one that was given the same values.
    """
    by_variant: dict[str, list[RunData]] = defaultdict(list)
    for run in runs:
        by_variant[str(run.settings["variant"] or "")].append(run)
    labels = {}
    for variant, variant_runs in by_variant.items():
        by_algo: dict[str, list[RunData]] = defaultdict(list)
        for run in variant_runs:
            by_algo[text(run.settings["algo"])].append(run)
        for algo, algo_runs in by_algo.items():  # a setting that only follows the algorithm does not count
            first = [variant] if variant else []
            if len(by_algo) > 1:
                first.append(algo)
            for path, words in _differences(algo_runs).items():
                labels[path] = ", ".join([*first, *words]) or algo
    return labels


def text(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.12g}" if isinstance(value, float) else json.dumps(value)


def _differences(runs: list[RunData]) -> dict[Path, list[str]]:
    keys = [key for key in _given_keys(runs) if _differs_within_an_env(runs, key)]
    alike: dict[tuple[str | None, ...], list[RunData]] = defaultdict(list)
    for run in runs:
        alike[tuple(_value(run, key) for key in keys)].append(run)
    differences: dict[Path, list[str]] = {}
    for values, same in alike.items():
        given = frozenset().union(*(run.given for run in same))
        words = [f"{_name(key)}={x}" for key, x in zip(keys, values, strict=True) if key[0] in given and x is not None]
        if keys and not words:
            words = [f"default {listed([_name(key) for key in keys])}"]
        differences |= {run.path: words for run in same}
    return differences


def _given_keys(runs: list[RunData]) -> list[_Key]:
    given, keys = frozenset().union(*(run.given for run in runs)) - _IGNORED, list[_Key]()
    for name in filter(given.__contains__, runs[0].settings):
        values = [run.settings[name] for run in runs]
        if all(isinstance(value, dict) for value in values):
            keys += [(name, entry) for entry in sorted(set().union(*values))]
        else:
            keys.append((name, None))
    return keys


def _differs_within_an_env(runs: list[RunData], key: _Key) -> bool:
    return len({(run.env_name, _value(run, key)) for run in runs}) > len({run.env_name for run in runs})


def _value(run: RunData, key: _Key) -> str | None:
    """None if the run's dict has no such entry."""
    name, entry = key
    if entry is not None and entry not in run.settings[name]:
        return None
    value = run.settings[name] if entry is None else run.settings[name][entry]
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else text(value)


def _name(key: _Key) -> str:
    return key[0] if key[1] is None else f"{key[0]}.{key[1]}"
