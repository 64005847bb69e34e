"""Writes settings.md from the settings themselves. `make docs` runs it."""

from pathlib import Path
from typing import get_args

from asyncrl.cli.flags import format_value
from asyncrl.config.fields import defaults, specs
from asyncrl.config.playing import EnjoySettings, EvaluateSettings
from asyncrl.config.presets import Kind, preset_settings
from asyncrl.config.settings import GROUPS, PRESETS, Config

INTRO = """# Settings

<!-- Written by `make docs`. Edit asyncrl/config/ or docs/make_settings.py, not this page. -->

Each setting is a flag of `train` and `bench`, an entry in a `--config` file and a keyword of `asyncrl.run`.
[Commands](commands.md#flags-and-files) has the syntax. Later wins: the base values below, those for the kind of
env or the preset, a resumed run's saved settings, the file, the flags.
"""
KINDS = """
These replace the base values. An env is `doom` if it is a built-in Doom task, else `pixels` if it observes an image,
else `continuous` if any action is a Box, else `discrete`. An empty cell keeps the base value.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def group_table(group: type) -> str:
    rows = []
    for name, spec in specs(group).items():
        choices = f" One of {', '.join(f'`{choice}`' for choice in spec.choices)}." if spec.choices else ""
        rows.append([f"`{name}`", f"`{format_value(spec.default)}`", spec.help + choices])
    return table(["setting", "base value", "meaning"], rows)


def preset_table(preset: str | None) -> str:
    by_kind = {kind: preset_settings(preset, kind) for kind in get_args(Kind)}
    rows = [
        [f"`{name}`", *(f"`{format_value(s[name])}`" if name in s else "" for s in by_kind.values())]
        for name in defaults(Config)
        if any(name in s for s in by_kind.values())
    ]
    return table(["setting", *by_kind], rows)


def page() -> str:
    return "\n".join(
        [
            INTRO,
            *(f"## {group.__doc__}\n\n{group_table(group)}" for group in GROUPS),
            f"## Defaults by kind of env\n{KINDS}\n{preset_table(None)}",
            *(f"## `--preset {name}`\n\n{about}.\n\n{preset_table(name)}" for name, about in PRESETS.items()),
            f"## Flags of `evaluate`\n\n{group_table(EvaluateSettings)}",
            f"## Flags of `enjoy`\n\n{group_table(EnjoySettings)}",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
