"""Which saved settings are kept when a run resumes, or when its config.json starts another run."""

from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.registry import ALGORITHMS, algorithm_spec
from asyncrl.config.context import Settings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.schedule import SCHEDULABLE
from asyncrl.config.settings import LIMITS, Config
from asyncrl.core.errors import SettingsError

RECORD_KEYS = ("format_version", "auto", "task_source", "run_id")
"""The entries of a run's config.json that are not settings."""
LOCATION_SETTINGS = ("experiment", "train_dir", "restart_behavior")
"""Settings that locate one run's folder, and so never carry over from its config.json."""
DEPEND_ON_LIMIT = ("epsilon_decay_steps", "replay_start")

DEPEND_ON_ENV_NAME = ("atari_sticky_actions", "atari_noop_max", "atari_flicker")
_DEPEND_ON_MACHINE = (
    *("device", "precision", "update_mode", "inference"),
    *("num_workers", "learner_threads", "native_vector_env"),
)
_DEPENDENTS: dict[str, tuple[str, ...]] = {
    "env": DEPEND_ON_ENV_NAME,
    "reward_info": ("predict_info",),
    "atari_sticky_actions": ("atari_noop_max",),
    "env_kwargs": ("atari_noop_max",),
    "sequence_length": ("sequence_overlap", "batch_size"),
    "epsilon_start": ("epsilon_ladder",),
    "epsilon_final": ("epsilon_ladder",),
    "learning_rate": ("lr_schedule",),
    "appo_form": ("with_vtrace", "kl_target"),
    "num_epochs": ("target_update_every",),
    "circular_buffer_size": ("target_update_every",),
    "critic_obs_keys": ("actor_critic_share_weights",),
    "kl_loss_coeff": ("use_kl_loss",),
    "kl_target": ("use_kl_loss",),
    **dict.fromkeys(LIMITS, (*LIMITS, *DEPEND_ON_LIMIT)),
}
"""For each setting, the automatic settings that are chosen again if it changes on resume."""

_KL_PENALTY = ("use_kl_loss", "kl_loss_coeff", "kl_target")
_FOLLOW_THE_BUDGET = {"num_envs", "num_workers", "batch_size", "num_epochs", "replay_ratio"}
_DECIDE_GUIDANCE = {"env", "env_wrappers", "obs_keys", "reward_info"}
# When dropped from a config.json, these resolve to the same values, or follow a changed flag.
_DERIVED = {
    *("async_rl", "with_vtrace", "native_vector_env", "target_update_every"),
    *(*_KL_PENALTY, "num_policies", *DEPEND_ON_ENV_NAME),
}
_DERIVED_FOR_Q = {
    *(name for spec in ALGORITHMS.values() if spec.is_q_learner for name in spec.defining_settings),
    *("epsilon_start", "epsilon_final", "sequence_length", "sequence_overlap", "burn_in", *DEPEND_ON_LIMIT),
} - {"value_rescaling"}


def kept_on_resume(saved: Mapping[str, Any], was_auto: list[str], given: Mapping[str, Any]) -> Settings:
    """The saved settings, without the automatic ones that depend on the machine or on a changed setting."""
    for name in ("algo", "preset"):  # the saved values of all the others were chosen for these
        wanted = given.get(name, saved[name])
        if (defaults(Config)[name] if wanted is AUTO else wanted) != saved[name]:
            raise SettingsError(
                f"--{name}={wanted} does not fit this experiment, which was started with {saved[name] or 'none'}. "
                "Leave it out to resume, or start another --experiment. --init_from carries the weights over."
            )
    outdated = set(_DEPEND_ON_MACHINE)
    if algorithm_spec(saved["algo"]).batch_is_one_rollout:
        outdated.add("batch_size")
    for name, value in given.items():
        if value != saved.get(name):
            outdated.update(_DEPENDENTS.get(name, ()))
    dropped = (outdated & set(was_auto)) | {"num_envs_per_worker", *given}
    return {name: value for name, value in saved.items() if name not in dropped}


def automatic_in(record: Mapping[str, Any]) -> set[str]:
    """The settings that a config.json lists as automatic. The user may have edited the file."""
    return set(map(str, record["auto"])) if isinstance(record.get("auto"), list) else set()


def kept_for_new_run(record: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """The entries of a run's config.json that apply to a new run with these other flags."""
    auto = automatic_in(record)
    old = algorithm_spec(str(record.get("algo")))
    new = algorithm_spec(flags["algo"]) if flags.get("algo") else old
    if new.name != old.name and (new.learns_action_values or old.learns_action_values):
        # Automatic values suit only the old algorithm.
        derived = auto - {"seed"}
    else:
        derived = _DERIVED | _DERIVED_FOR_Q if old.learns_action_values else _DERIVED
        if flags.keys() & set(LIMITS):
            derived = derived | _FOLLOW_THE_BUDGET
        if record.get("reward_info") and (new.name != old.name or flags.keys() & _DECIDE_GUIDANCE):
            derived = derived | {*old.guided_defaults, *SCHEDULABLE}
        if new.name == old.name and not flags.keys() & {"appo_form", *_KL_PENALTY}:  # its default may have changed
            derived = derived - set(_KL_PENALTY if record.get("use_kl_loss") else ["use_kl_loss"])
        # A run of format 1 has none of these settings, and trained without them.
        record = {"normalize_rewards": False, "stretch_pixels": False, "center_one_sided_actions": False, **record}
        record = {"encoder_grid_filters": [], "center_advantages": False, "reward_info": [], **record}
    # num_envs carries the same information as num_envs_per_worker, and is also right when the shards are uneven.
    left_out = {*RECORD_KEYS, *LOCATION_SETTINGS, "num_envs_per_worker", *(derived & auto)}
    return {key: value for key, value in record.items() if key not in left_out}
