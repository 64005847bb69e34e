"""Sample Factory's flags and env names, and how their meaning differs here. docs/sample-factory.md has the table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncrl.config.context import EnvFamily
from asyncrl.config.fields import setting, settings_of
from asyncrl.core.plugins import REGISTERED

if TYPE_CHECKING:
    from asyncrl.config.settings import Config

ENV_NAMES = {
    "mujoco_ant": "Ant-v4",
    "mujoco_doublependulum": "InvertedDoublePendulum-v4",
    "mujoco_halfcheetah": "HalfCheetah-v4",
    "mujoco_hopper": "Hopper-v4",
    "mujoco_humanoid": "Humanoid-v4",
    "mujoco_pendulum": "InvertedPendulum-v4",
    "mujoco_reacher": "Reacher-v4",
    "mujoco_swimmer": "Swimmer-v4",
    "mujoco_walker": "Walker2d-v4",
    "atari_asteroid": "atari_asteroids",
    "atari_kongfumaster": "atari_kung_fu_master",
    "atari_montezuma": "atari_montezuma_revenge",
}
_DOOM_SIZE = {"res_w": 128, "res_h": 72}


@dataclass(frozen=True, kw_only=True)
class SampleFactorySettings:
    """Sample Factory compatibility"""

    env_frameskip: int | None = setting(None, "The frame skip cannot be changed, so this must equal the env's.", low=1)
    wide_aspect_ratio: bool = setting(False, "Doom is always rendered at 4:3, so this must be off.")
    # The settings below have no effect. Each help text is also printed in the start-up warning.
    res_w: int | None = setting(None, "Doom's frames are always 128 pixels wide, and no other env is resized.", low=1)
    res_h: int | None = setting(None, "Doom's frames are always 72 pixels high, and no other env is resized.", low=1)
    worker_num_splits: int | None = setting(
        None,
        "A rollout worker always has two groups of envs with central inference, and one with local inference.",
        low=1,
    )
    batched_sampling: bool | None = setting(None, "A vector env is always stepped as a batch.")
    recurrence: int | None = setting(
        None, "A recurrent core's gradients always propagate through the whole rollout.", low=-1
    )
    value_bootstrap: bool | None = setting(
        None, "Truncated episodes always bootstrap from the value of their final observation."
    )
    benchmark: bool | None = setting(None, "Use `asyncrl bench` to measure speed.")
    decorrelate_envs_on_one_worker: bool | None = setting(None, "Envs take no random steps before training.")
    decorrelate_experience_max_seconds: float | None = setting(None, "Workers start without a delay.", low=0)
    obs_scale: float | None = setting(
        None, "pixel_scale divides uint8 pixels, and normalize_input standardises other observations."
    )
    obs_subtract_mean: float | None = setting(
        None, "pixel_mean is subtracted from uint8 pixels, and normalize_input standardises other observations."
    )
    reward_clip: float | None = setting(
        None, "Only Atari's rewards are clipped. Wrap another env in Gymnasium's ClipReward.", low=0
    )
    summaries_use_frameskip: bool | None = setting(None, "The metrics have both steps and frames.")
    save_milestones_sec: float | None = setting(None, "Use save_milestones_every_steps to keep permanent checkpoints.")
    pbt_replace_reward_gap_absolute: float | None = setting(
        None, "Only the relative gap, pbt_replace_reward_gap, decides whether a policy is replaced.", low=0
    )


@dataclass(frozen=True, kw_only=True)
class SampleFactoryEnjoyFlags:
    """Sample Factory compatibility"""

    experiment: str | None = setting(None, "Name of the run's folder in train_dir, as an alternative to RUN.")
    train_dir: str | None = setting(None, "The folder that holds the experiment (default train_dir).")
    algo: str | None = setting(None, "The algorithm's name. If given, it must match the run's.")
    load_checkpoint_kind: str | None = setting(None, "An alias of --checkpoint.", choices=("latest", "best"))
    max_num_episodes: int | None = setting(None, "An alias of --episodes.", low=1)
    eval_deterministic: bool | None = setting(None, "An alias of --deterministic.")
    policy_index: int | None = setting(None, "An alias of --policy.", low=0)
    save_video: bool = setting(False, "Record replay.mp4 in the run's folder.")
    no_render: bool = setting(False, "Open no window. Without a video, only print the scores, as evaluate does.")


def translate_env_name(name: str) -> str:
    """Translate a Sample Factory env name, unless the user has registered an env under it."""
    return name if name in REGISTERED["env"] else ENV_NAMES.get(name, name)


def differences(c: "Config", explicit: Mapping[str, Any], family: EnvFamily) -> Iterator[str]:
    """How this run departs from what the flags that the user wrote mean in Sample Factory."""
    compatibility_flags = {
        name: explicit[name] for name in settings_of(SampleFactorySettings) if explicit.get(name) is not None
    }
    for name, value in compatibility_flags.items():
        if not _matches_behavior(c, name, value, family):
            yield f"Warning: --{name}={value} has no effect here. {settings_of(SampleFactorySettings)[name].help}"
    decays = c.lr_schedule == "linear_decay" and "lr_schedule" not in explicit
    if "learning_rate" in explicit and decays and c.preset != "reference":
        yield (
            f"The learning rate falls from {c.learning_rate:g} to 0 at the run's limit. "
            "--lr_schedule constant keeps it, as Sample Factory does."
        )


def _matches_behavior(c: "Config", name: str, value: Any, family: EnvFamily) -> bool:
    if name in ("env_frameskip", "wide_aspect_ratio"):  # any other value is refused
        return True
    if name in _DOOM_SIZE:
        return family == "doom" and value == _DOOM_SIZE[name]
    if name == "recurrence":
        return value in (-1, c.rollout if c.use_rnn else 1)
    if name == "worker_num_splits":
        return value == (2 if c.inference == "central" else 1)
    if name == "value_bootstrap":
        return value
    if name in ("benchmark", "decorrelate_envs_on_one_worker", "decorrelate_experience_max_seconds"):
        return not value
    return False
