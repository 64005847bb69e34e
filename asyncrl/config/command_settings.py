"""The settings of `evaluate`, `enjoy`, `export`, `push`, `sweep` and `report`."""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.env_settings import OPPONENT_HELP, parse_wrappers
from asyncrl.config.fields import parse_names, setting
from asyncrl.config.settings import PLUGIN_HELP, EnvLike, parse_device, parse_env

MAX_EVAL_ENVS = 16
"""The most envs that an evaluation builds by default. More would add start-up time and memory, and little speed."""

_POLICY_HELP = "Index of the policy to load. By default, the best policy of a population, or else 0."


@dataclass(frozen=True, kw_only=True)
class PlaySettings:
    policy: int | None = setting(None, _POLICY_HELP, low=0)
    opponent: str | None = setting(None, OPPONENT_HELP)
    checkpoint: str = setting("latest", "The checkpoint to load: latest, best or the path of a file.")
    env: EnvLike | None = setting(
        None, "The env to play. By default, the run's env. Required if that env is custom code.", parse=parse_env
    )
    env_wrappers: list[Any] | None = setting(
        None,
        "The env's wrappers, as a JSON list. By default, the run's. Required if any of those is custom code.",
        parse=parse_wrappers,
    )
    eval_env_kwargs: dict[str, Any] | None = setting(
        None,
        "Keyword arguments that are laid over the run's env_kwargs, as JSON. By default, the run's eval_env_kwargs. "
        "{} plays the training env.",
    )
    plugin: str | None = setting(None, PLUGIN_HELP)
    seed: int = setting(0, "Random seed for the episodes and the sampled actions.", low=0, high=2**63)
    deterministic: bool = setting(False, "Take the most likely action instead of sampling.")
    max_episode_steps: int = setting(
        27_000, "Truncate an episode after this many steps, and report it as capped.", low=1
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(PlaySettings):
    """Scoring"""

    episodes: int = setting(30, "Number of episodes to play.", low=1)
    frames: int | None = setting(
        None, "Play whole episodes until this many frames have been played. Replaces episodes.", low=1
    )
    num_envs: int | None = setting(
        None,
        f"Number of envs that play side by side. By default, as many as the policy trained on, up to {MAX_EVAL_ENVS}.",
        low=1,
    )
    device: str = setting("cpu", "The policy's device: auto, cpu, cuda, cuda:N or mps.", parse=parse_device)


@dataclass(frozen=True, kw_only=True)
class EnjoySettings(PlaySettings):
    """Watching"""

    episodes: int | None = setting(
        None, "Number of episodes to play. By default, 1 for a video, or until the window is closed.", low=1
    )
    video: str | None = setting(None, "Record to this .mp4 or .gif file instead of opening a window.")


@dataclass(frozen=True, kw_only=True)
class RecordSettings(PlaySettings):
    """Recording"""

    episodes: int = setting(1, "Number of episodes to record.", low=1)


@dataclass(frozen=True, kw_only=True)
class PushSettings(PlaySettings):
    """Pushing"""

    repo: str | None = setting(None, "Required: the repository on the Hub, as USER/NAME. It is created if need be.")
    public: bool = setting(False, "Make a new repository public. By default, it is private.")
    episodes: int = setting(30, "Number of episodes to play for the model card's score.", low=1)
    video: bool = setting(True, "Upload a video of one episode, if the env can render.")
    keep: tuple[str, ...] = setting(
        (),
        "Keyword arguments to upload although they look private, by the names that push prints.",
        parse=parse_names,
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Exporting"""

    out: str = setting("policy.onnx", "The ONNX file to write.")
    policy: int | None = setting(None, _POLICY_HELP, low=0)
    checkpoint: str = setting("latest", "The checkpoint to load: latest, best or the path of a file.")
    plugin: str | None = setting(None, PLUGIN_HELP)


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweeping"""

    dry_run: bool = setting(False, "Check and list the trials without starting any.")
    trials: int | None = setting(None, "The number of trials of a search. By default, the file's.", low=1)
    prune: bool = setting(True, "Stop a search's trial early if it scores below the median of the finished ones.")
    best_seeds: int = setting(
        4, "Train a search's trial on this many seeds in all before it counts as the best.", low=1, high=100
    )
    parallel: int | None = setting(
        None,
        "Number of trials to run at a time. By default, one per GPU, or one per core without a GPU, "
        "and in a search at most a quarter of the trials.",
        low=1,
    )
    cores_per_trial: int | None = setting(
        None, "CPU cores for each trial. By default, an equal part of this machine's cores, or 2 on Ray.", low=1
    )
    executor: str = setting("local", "Run the trials on this machine, or on a Ray cluster.", choices=("local", "ray"))


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Reporting"""

    out: str = setting(
        "report.html",
        "The file to write: a full report (.html), the learning curves (.png) or the final scores (.csv).",
    )
    metric: str = setting("score_mean", "The metric to plot: any key of metrics.jsonl, such as entropy or info/KEY.")
    curves: bool = setting(
        False, "Write the points of the learning curves to the .csv file, instead of the final scores."
    )
