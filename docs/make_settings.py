"""Writes settings.md from the settings themselves. `make docs` runs it."""

from pathlib import Path

from asyncrl.cli.flags import format_value
from asyncrl.config.fields import defaults, specs
from asyncrl.config.kinds import KINDS, Settings
from asyncrl.config.playing import EnjoySettings, EvaluateSettings
from asyncrl.config.presets import preset_settings
from asyncrl.config.settings import ALGORITHMS, GROUPS, PRESETS, Config

INTRO = """# Settings

<!-- Written by `make docs`. Edit asyncrl/config/ or docs/make_settings.py, not this page. -->

Each setting is a flag of `train` and `bench`, an entry in a `--config` file and a keyword of `asyncrl.run`.
[Commands](commands.md#flags-and-files) has the syntax. Later wins: the base values below, those for the kind of
env or the preset, a resumed run's saved settings, the file, the flags.
"""
BY_KIND = """
These replace the base values. An env is `doom` or `atari` if it is one of those built-in tasks, else `pixels` if it
observes an image, else `continuous` if any action is a Box, else `discrete`. An empty cell changes nothing.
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
    """What every algorithm has for each kind of env, then what each one adds."""
    settings = {algo: {kind: preset_settings(preset, algo, kind) for kind in KINDS} for algo in ALGORITHMS}
    common = {
        kind: {name: value for name, value in s.items() if all(o[kind].get(name) == value for o in settings.values())}
        for kind, s in settings["appo"].items()
    }
    sections = {"Every algorithm": common} | {
        f"`{algo}`": {kind: {name: s[name] for name in s.keys() - common[kind].keys()} for kind, s in by_kind.items()}
        for algo, by_kind in settings.items()
    }
    return "\n".join(f"### {title}\n\n{preset_table(s)}" for title, s in sections.items() if any(s.values()))


def page() -> str:
    return "\n".join(
        [
            INTRO,
            *(f"## {group.__doc__}\n\n{group_table(group)}" for group in GROUPS),
            f"## Defaults by kind of env\n{BY_KIND}\n{preset_tables(None)}",
            *(f"## `--preset {name}`\n\n{about}.\n\n{preset_tables(name)}" for name, about in PRESETS.items()),
            f"## Flags of `evaluate`\n\n{group_table(EvaluateSettings)}",
            f"## Flags of `enjoy`\n\n{group_table(EnjoySettings)}",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
