"""Writes settings.md from the settings themselves. `make docs` runs it."""

from pathlib import Path

from asyncrl.cli.flags import format_value
from asyncrl.config.command_settings import (
    EnjoySettings,
    EvaluateSettings,
    ExportSettings,
    ReportSettings,
    SweepSettings,
)
from asyncrl.config.context import ENV_FAMILIES, Settings
from asyncrl.config.fields import defaults, specs
from asyncrl.config.presets import preset_settings
from asyncrl.config.q_settings import Q_ALGORITHMS, REPLAY_ALGORITHMS
from asyncrl.config.sample_factory import SampleFactoryEnjoyFlags
from asyncrl.config.settings import ALGORITHMS, GROUPS, PRESETS, Config

INTRO = """# Settings

<!-- Written by `make docs`. Edit asyncrl/config/ or docs/make_settings.py, not this page. -->

Each setting is a flag of `train`, `bench` and `sweep`, an entry in a `--config` file and a keyword of `asyncrl.run`.
[Commands](commands.md#flags-and-files) has the syntax. Later wins: the base values below, those for the kind of
env or the preset, a resumed run's saved settings, the file, the flags.
"""
BY_KIND = """
These replace the base values. An env is `doom` or `atari` if it is one of those built-in tasks, else `pixels` if it
observes an image, else `continuous` if any action is a Box, else `discrete`. An empty cell changes nothing.

Unless you give `batch_size` or a preset, a learner with no replay multiplies it by the number of whole 32s of envs, up
to 8, so that more envs do not age the data. With images, at most 8 envs a worker count.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def group_table(group: type) -> str:
    rows = []
    for name, spec in specs(group).items():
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


def preset_tables(preset: str | None) -> str:
    actor_critics = "" if preset == "data_efficient" else actor_critic_tables(preset)
    return "\n".join(filter(None, (actor_critics, q_tables(preset))))


def actor_critic_tables(preset: str | None) -> str:
    """What all have for each kind of env, then what each one adds."""
    algos = [algo for algo in ALGORITHMS if algo not in Q_ALGORITHMS]
    settings = {algo: {kind: preset_settings(preset, algo, kind) for kind in ENV_FAMILIES} for algo in algos}
    common = {
        kind: {name: value for name, value in s.items() if all(o[kind].get(name) == value for o in settings.values())}
        for kind, s in settings["appo"].items()
    }
    sections = {"Every actor-critic": common} | {
        f"`{algo}`": {kind: {name: s[name] for name in s.keys() - common[kind].keys()} for kind, s in by_kind.items()}
        for algo, by_kind in settings.items()
    }
    return "\n".join(f"### {title}\n\n{preset_table(s)}" for title, s in sections.items() if any(s.values()))


def q_tables(preset: str | None) -> str:
    """DQN's settings for each kind of env, then how each other Q learner differs."""
    kinds = [kind for kind in ENV_FAMILIES if kind != "continuous"]
    dqn = {kind: preset_settings(preset, "dqn", kind) for kind in kinds}
    others = {f"`{algo}`": (algo, None) for algo in (REPLAY_ALGORITHMS if preset == "data_efficient" else Q_ALGORITHMS)}
    rows = []
    for title, (algo, use_rnn) in (others | {"any with `use_rnn`": ("dqn", True)}).items():
        lists: dict[str, list[str]] = {}
        changes = {kind: differences(dqn[kind], preset_settings(preset, algo, kind, use_rnn)) for kind in kinds}
        for change in dict.fromkeys(change for own in changes.values() for change in own):
            where = [kind for kind in kinds if change in changes[kind]]
            lists.setdefault("all" if where == kinds else ", ".join(where), []).append(change)
        rows += [[title, where, ", ".join(own)] for where, own in lists.items()]
    same = all(s == dqn["atari"] for s in dqn.values())
    return (
        f"### `dqn`\n\n{preset_table({'value': dqn['atari']} if same else dqn)}\n"
        f"### The other Q learners\n\n{table(['algorithm', 'kind of env', 'differences from `dqn`'], rows)}"
    )


def differences(base: Settings, other: Settings) -> list[str]:
    plain = defaults(Config)
    pairs = ((name, value) for name, value in (plain | other).items() if value != (plain | base)[name])
    return [f"`{name}={format_value(value)}`" for name, value in pairs]


def page() -> str:
    return "\n".join(
        [
            INTRO,
            *(f"## {group.__doc__}\n\n{group_table(group)}" for group in GROUPS),
            f"## Defaults by kind of env\n{BY_KIND}\n{preset_tables(None)}",
            *(f"## `--preset {name}`\n\n{about}.\n\n{preset_tables(name)}" for name, about in PRESETS.items()),
            f"## Flags of `evaluate`\n\n{group_table(EvaluateSettings)}",
            f"## Flags of `enjoy`\n\n{group_table(EnjoySettings)}",
            f"### For Sample Factory's commands\n\n{group_table(SampleFactoryEnjoyFlags)}",
            f"## Flags of `export`\n\n{group_table(ExportSettings)}",
            f"## Flags of `sweep`\n\n{group_table(SweepSettings)}",
            f"## Flags of `report`\n\n{group_table(ReportSettings)}",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
