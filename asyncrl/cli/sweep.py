"""The `sweep` command."""

from pathlib import Path
from typing import Any

from asyncrl.cli.command import Command
from asyncrl.cli.flags import take_flags
from asyncrl.config.command_settings import SweepSettings
from asyncrl.config.fields import coerce
from asyncrl.config.settings import SECTIONS, Config
from asyncrl.core.plugins import load_plugin


def _sweep(file: str, flags: dict[str, Any]) -> None:
    options = take_flags(flags, SweepSettings)
    load_plugin(flags)
    given = coerce(Config, flags)
    from asyncrl.experiments.sweeps.running import run_sweep

    run_sweep(Path(file).expanduser(), given, options)


COMMAND = Command(
    "sweep",
    "Run a grid or a search, each trial in TRAIN_DIR/EXPERIMENT/, and resume it when run again. FILE is YAML "
    "settings with grid_search, seeds and variants, or with uniform, loguniform, choice and trials, or one of RLlib's "
    "experiment files. The experiment is named after the file by default. train's flags override the file in every "
    "trial.",
    (SweepSettings, *SECTIONS),
    _sweep,
    takes="FILE",
)
