"""Writes settings.md from the settings themselves. `make docs` runs it."""

from pathlib import Path

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.cli.flags import format_value
from asyncrl.config.command_settings import (
    EnjoySettings,
    EvaluateSettings,
    ExportSettings,
    PushSettings,
    ReportSettings,
    SweepSettings,
)
from asyncrl.config.context import ENV_FAMILIES, EnvFamily, Settings
from asyncrl.config.defaults import ENV_FAMILY_DEFAULTS, default_settings
from asyncrl.config.fields import defaults, settings_of
from asyncrl.config.sample_factory import SampleFactoryEnjoyFlags
from asyncrl.config.settings import PRESETS, SECTIONS, Config

INTRO = """# Settings

<!-- Written by `make docs`. Edit asyncrl/config/, asyncrl/algorithms/ or docs/make_settings.py, not this page. -->

Each setting is a flag of `train`, `bench` and `sweep`, an entry in a `--config` file and a keyword of `asyncrl.run`.
[Commands](commands.md#flags-and-files) has the syntax. Each of these overrides the ones before it: the base values
below, the env family's defaults, the algorithm's defaults for that family, a resumed run's saved settings, the file,
the flags. A preset replaces the family's and the algorithm's defaults.
`asyncrl train --dry_run` prints each value with its source.
"""
BY_FAMILY = """
These replace the base values. An env's family is `doom` or `atari` if it is one of those built-in tasks, else `pixels`
if it observes an image, else `continuous` if any action is a Box, else `discrete`. An empty cell changes nothing.

The sizes are those of a long run. They [follow the budget](budget.md), the env's cost and `num_envs`.
"""
GUIDED = """
These replace the `doom` defaults above when a run has [guidance](envs.md#guidance-on-the-battle-maps).
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def group_table(group: type) -> str:
    rows = []
    for name, spec in settings_of(group).items():
        choices = f" One of {', '.join(f'`{choice}`' for choice in spec.choices)}." if spec.choices else ""
        rows.append([f"`{name}`", f"`{format_value(spec.default)}`", spec.help + choices])
    return table(["setting", "base value", "meaning"], rows)


def preset_table(columns: dict[str, Settings]) -> str:
    rows = [
        [f"`{name}`", *(f"`{format_value(s[name])}`" if name in s else "" for s in columns.values())]
        for name in defaults(Config)
        if any(name in s for s in columns.values())
    ]
    return table(["setting", *columns], rows)


def algorithm_settings(preset: str | None, algo: str, family: EnvFamily, use_rnn: bool | None = None) -> Settings:
    """An algorithm's defaults, without the entries that every algorithm has for the family."""
    shared = {} if preset else ENV_FAMILY_DEFAULTS[family]
    settings = default_settings(preset, algo, family, use_rnn)
    return {name: value for name, value in settings.items() if name not in shared or value != shared[name]}


def preset_tables(preset: str | None) -> str:
    actor_critics = "" if preset == "data_efficient" else actor_critic_tables(preset)
    return "\n".join(filter(None, (actor_critics, sac_table(preset), q_tables(preset))))


def actor_critic_tables(preset: str | None) -> str:
    """The defaults that all actor-critics share for each env family, then what each one adds."""
    algos = [algo for algo, spec in ALGORITHMS.items() if spec.objective == "actor_critic"]
    settings = {algo: {family: algorithm_settings(preset, algo, family) for family in ENV_FAMILIES} for algo in algos}
    common = {
        family: {
            name: value for name, value in s.items() if all(o[family].get(name) == value for o in settings.values())
        }
        for family, s in settings["appo"].items()
    }
    sections = {"Every actor-critic": common} | {
        f"`{algo}`": {
            family: {name: s[name] for name in s.keys() - common[family].keys()} for family, s in by_family.items()
        }
        for algo, by_family in settings.items()
    }
    return "\n".join(f"### {title}\n\n{preset_table(s)}" for title, s in sections.items() if any(s.values()))


def sac_table(preset: str | None) -> str:
    if preset not in ALGORITHMS["sac"].defaults:
        return ""
    columns = {family: algorithm_settings(preset, "sac", family) for family in ("pixels", "continuous")}
    return f"### `sac`\n\n{preset_table(columns)}"


def q_tables(preset: str | None) -> str:
    """DQN's settings for each env family, then how each other Q learner differs."""
    families = [family for family in ENV_FAMILIES if family != "continuous"]
    dqn = {family: algorithm_settings(preset, "dqn", family) for family in families}
    others = {f"`{x.name}`": (x.name, None) for x in ALGORITHMS.values() if x.is_q_learner and preset in x.defaults}
    rows = []
    for title, (algo, use_rnn) in (others | {"any with `use_rnn`": ("dqn", True)}).items():
        lists: dict[str, list[str]] = {}
        changes = {
            family: differences(dqn[family], algorithm_settings(preset, algo, family, use_rnn)) for family in families
        }
        for change in dict.fromkeys(change for entries in changes.values() for change in entries):
            where = [family for family in families if change in changes[family]]
            lists.setdefault("all" if where == families else ", ".join(where), []).append(change)
        rows += [[title, where, ", ".join(entries)] for where, entries in lists.items()]
    same = all(s == dqn["atari"] for s in dqn.values())
    return (
        f"### `dqn`\n\n{preset_table({'value': dqn['atari']} if same else dqn)}\n"
        f"### The other Q learners\n\n{table(['algorithm', 'env family', 'differences from `dqn`'], rows)}"
    )


def guided_table() -> str:
    return preset_table({f"`{x.name}`": x.guided_defaults for x in ALGORITHMS.values() if x.guided_defaults})


def differences(base: Settings, other: Settings) -> list[str]:
    base_values = defaults(Config)
    pairs = ((name, value) for name, value in (base_values | other).items() if value != (base_values | base)[name])
    return [f"`{name}={format_value(value)}`" for name, value in pairs]


def page() -> str:
    return "\n".join(
        [
            INTRO,
            *(f"## {group.__doc__}\n\n{group_table(group)}" for group in SECTIONS),
            f"## Defaults by env family\n{BY_FAMILY}",
            f"### Every algorithm\n\n{preset_table(ENV_FAMILY_DEFAULTS)}\n{preset_tables(None)}",
            f"## Defaults on Doom's battle maps\n{GUIDED}\n{guided_table()}",
            *(f"## `--preset {name}`\n\n{about}.\n\n{preset_tables(name)}" for name, about in PRESETS.items()),
            f"## Flags of `evaluate`\n\n{group_table(EvaluateSettings)}",
            f"## Flags of `enjoy`\n\n{group_table(EnjoySettings)}",
            f"### For Sample Factory's commands\n\n{group_table(SampleFactoryEnjoyFlags)}",
            f"## Flags of `export`\n\n{group_table(ExportSettings)}",
            f"## Flags of `push`\n\n{group_table(PushSettings)}",
            f"## Flags of `sweep`\n\n{group_table(SweepSettings)}",
            f"## Flags of `report`\n\n{group_table(ReportSettings)}",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
