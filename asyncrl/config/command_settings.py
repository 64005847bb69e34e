"""The settings of the commands that use a trained policy."""

from dataclasses import dataclass

from asyncrl.config.fields import setting
from asyncrl.config.settings import OPPONENT_HELP, PLUGIN_HELP, EnvLike, parse_env

_POLICY_HELP = "Which of the run's policies. By default the one that leads a population, or else 0."


@dataclass(frozen=True, kw_only=True)
class PlaySettings:
    policy: int | None = setting(None, _POLICY_HELP, low=0)
    opponent: str | None = setting(None, OPPONENT_HELP)
    checkpoint: str = setting("latest", "latest, best or a checkpoint file.")
    env: EnvLike | None = setting(None, "The env. Needed if it is your own code; else the run's.", parse=parse_env)
    plugin: str | None = setting(None, PLUGIN_HELP)
    seed: int = setting(0, "Seeds the episodes and the sampled actions.", low=0, high=2**63)
    deterministic: bool = setting(False, "Take the most likely action, in place of sampling.")
    max_episode_steps: int = setting(27_000, "Cut an episode off after this many steps, and flag it.", low=1)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(PlaySettings):
    """Scoring"""

    episodes: int = setting(30, "How many episodes to play.", low=1)
    frames: int | None = setting(None, "In place of a count, play whole episodes until this many frames.", low=1)


@dataclass(frozen=True, kw_only=True)
class EnjoySettings(PlaySettings):
    """Watching"""

    episodes: int | None = setting(None, "How many to play. A video has 1, and a window plays until closed.", low=1)
    video: str | None = setting(None, "Record to this .mp4 or .gif file, in place of opening a window.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Exporting"""

    out: str = setting("policy.onnx", "The file to write.")
    policy: int | None = setting(None, _POLICY_HELP, low=0)
    checkpoint: str = setting("latest", "latest, best or a checkpoint file.")
    plugin: str | None = setting(None, PLUGIN_HELP)


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweeping"""

    dry_run: bool = setting(False, "Check and list the trials, and start none.")
    parallel: int | None = setting(None, "Trials at a time. By default one for each GPU, or else each core.", low=1)
    cores_per_trial: int | None = setting(None, "By default an equal share of this machine's, or 2 on Ray.", low=1)
    executor: str = setting("local", "Run the trials on this machine, or on a Ray cluster.", choices=("local", "ray"))


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Reporting"""

    out: str = setting("report.html", "A page (.html), the curves (.png) or the table of final scores (.csv).")
    curves: bool = setting(False, "For a .csv: the curves' points, in place of the final scores.")
