"""The settings of the env, and of evaluation during training."""

import json
from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import parse_json, parse_names, setting

OPPONENT_HELP = "The opponent in a multi-agent env: random, a run folder or a checkpoint file."


def parse_wrappers(value: Any) -> list[Any]:
    """The list as JSON restores it, with a bare name for each wrapper that has no keywords."""
    example = '["FlattenObservation", {"FrameStackObservation": {"stack_size": 4}}]'
    problem = ValueError(f"must be a JSON list whose entries are a name or {{name: keywords}}, such as '{example}'.")
    try:
        entries = json.loads(json.dumps(parse_json(value, example), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise problem from None
    if not isinstance(entries, list):
        raise problem
    wrappers = []
    for entry in entries:
        name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, {})
        if not (isinstance(name, str) and isinstance(kwargs, dict)):
            raise problem
        wrappers.append({name: kwargs} if kwargs else name)
    return wrappers


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """The env"""

    env_wrappers: list[Any] = setting(
        [],
        "Wrappers to apply to each env in order, as a JSON list. An entry is a name or {name: keywords}. A name is "
        "one of gymnasium.wrappers, or module:Name.",
        parse=parse_wrappers,
    )
    obs_keys: tuple[str, ...] = setting(
        (),
        "Keys of a Dict observation to use, with a.b for a nested key. By default, all but those that hold text.",
        parse=parse_names,
    )
    info_keys: tuple[str, ...] = setting(
        (),
        "Keys of numeric info entries to report, with a.b for a nested key. An episode reports each one's last value.",
        parse=parse_names,
    )
    atari_sticky_actions: float | None = setting(
        None,
        "Probability that an Atari frame repeats the previous action (default 0.25 for ALE/...-v5 ids, else 0).",
        low=0,
        high=1,
    )
    atari_noop_max: int | None = setting(
        None,
        "Maximum number of no-op frames at the start of an Atari game (default 30, or 0 for ALE/...-v5 ids with "
        "sticky actions).",
        low=0,
        high=10_000,
    )
    atari_episodic_life: bool | None = setting(
        None, "End the training episode, but not the Atari game, when a life is lost (default true)."
    )
    atari_clip_rewards: bool | None = setting(None, "Clip Atari's training rewards to [-1, 1] (default true).")
    atari_frame_size: int | None = setting(
        None, "Height and width of Atari frames, in pixels (default 84).", low=16, high=210
    )
    atari_frame_stack: int | None = setting(
        None, "Number of Atari frames stacked in one observation (default 4).", low=1, high=15
    )
    atari_max_frames: int | None = setting(
        None, "Truncate an Atari game after this many frames (default 108,000).", low=4, high=2**30
    )
    atari_flicker: float | None = setting(
        None, "Probability that an Atari frame is blanked (default 0).", low=0, high=1
    )
    atari_full_action_space: bool | None = setting(
        None, "Use all 18 Atari actions instead of the game's minimal action set (default false)."
    )


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Evaluation during training"""

    eval_every_steps: int | None = setting(
        None,
        "Steps between evaluations on separate envs. A last one runs at the run's limit. 0 or none disables them. "
        "Self-play in a zero-sum turn-based game evaluates by default.",
        low=0,
    )
    eval_episodes: int = setting(10, "Number of episodes in each evaluation.", low=1)
    eval_frames: int | None = setting(
        None, "Evaluate on whole episodes until this many frames have been played. Replaces eval_episodes.", low=1
    )
    eval_num_envs: int | None = setting(
        None, "Number of envs that play an evaluation side by side. By default, those of training, at most 16.", low=1
    )
    eval_deterministic: bool = setting(False, "Take the most likely action during evaluation, instead of sampling.")
    eval_max_episode_steps: int = setting(
        27_000, "Truncate an evaluation episode after this many steps, and report it as capped.", low=1
    )
    eval_opponent: str | None = setting(None, OPPONENT_HELP)
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments that are laid over env_kwargs for the evaluation's envs, as JSON."
    )
    eval_video: bool = setting(False, "Record the first episode of each evaluation in the run's videos folder.")
