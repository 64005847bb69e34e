"""The `enjoy` command."""

from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.cli.command import Command
from asyncrl.cli.evaluate import describe_scores
from asyncrl.cli.flags import take_flags
from asyncrl.config.command_settings import EnjoySettings
from asyncrl.config.fields import build, coerce, defaults
from asyncrl.config.sample_factory import SampleFactoryEnjoyFlags
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin

_RENAMED = {
    "load_checkpoint_kind": "checkpoint",
    "max_num_episodes": "episodes",
    "eval_deterministic": "deterministic",
    "policy_index": "policy",
}


def _enjoy(positionals: list[str], flags: dict[str, Any]) -> None:
    sf_flags = take_flags(flags, SampleFactoryEnjoyFlags)
    run = _find_run(positionals, sf_flags)
    load_plugin(flags)
    given = coerce(EnjoySettings, flags)
    for name, asyncrl_name in _RENAMED.items():
        value = getattr(sf_flags, name)
        if value is not None and given.setdefault(asyncrl_name, value) != value:
            raise SettingsError(f"--{name} and --{asyncrl_name} are one setting. Keep one.")
    from asyncrl.evaluation.watching import watch
    from asyncrl.runs.folder import RunFolder
    from asyncrl.runs.hub import is_on_hub, local_path
    from asyncrl.runs.lookup import run_of

    path = local_path(run)
    folder = RunFolder(run_of(path))
    if sf_flags.algo and sf_flags.algo.lower() != (algo := folder.read_record()["algo"]):
        raise SettingsError(f"{run} was trained with {algo}, not {sf_flags.algo}. Leave out --algo.")
    if sf_flags.save_video:
        given.setdefault("video", str((Path() if is_on_hub(run) else folder.path) / "replay.mp4"))
    if sf_flags.no_render and not given.get("video"):
        print(describe_scores(asyncrl.evaluate_run(path, **given)))
    else:
        watch(path, build(EnjoySettings, given))


def _find_run(positionals: list[str], flags: SampleFactoryEnjoyFlags) -> str:
    if positionals and (flags.experiment or flags.train_dir):
        raise SettingsError(f"{positionals[0]} already names the run. Leave out --experiment and --train_dir.")
    if positionals:
        return positionals[0]
    if not flags.experiment:
        raise SettingsError("Name a run's folder, or give --experiment. Usage: asyncrl enjoy RUN [flags]")
    return str(Path(flags.train_dir or defaults(Config)["train_dir"]) / flags.experiment)


COMMAND = Command(
    "enjoy",
    "Watch a policy play in a window, or record it with no display. RUN is a run's folder.",
    (EnjoySettings, SampleFactoryEnjoyFlags),
    _enjoy,
    takes="[RUN]",
)
