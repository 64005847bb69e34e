"""Builds a complete Config from the user's settings, with the rules that choose what the defaults leave as AUTO."""

import dataclasses
import math
import secrets
from collections.abc import Mapping
from typing import Any

from asyncrl.config.budget import step_limit
from asyncrl.config.conflicts import conflicts
from asyncrl.config.context import IMAGE_FAMILIES, EnvCosts, EnvFamily, Hardware
from asyncrl.config.defaults import ResolvedSettings, default_settings
from asyncrl.config.fields import defaults
from asyncrl.config.policy_settings import default_policy_count, policy_problems
from asyncrl.config.schedule import for_batch_size, taken_over, without
from asyncrl.config.settings import Config
from asyncrl.config.sizing import choose_sizes
from asyncrl.core.errors import refuse
from asyncrl.core.seeds import derive_seed

_MIN_TARGET_PERIOD = 8
_CHANGE_THE_BATCH = {"rollout", "num_envs", "num_envs_per_worker", "num_workers"}
_PADDED_CONVNETS = ("convnet_42", "resnet_impala", "resnet_btr")


def resolve(
    given: Mapping[str, Any],
    kept: Mapping[str, Any],
    family: EnvFamily,
    hardware: Hardware,
    costs: EnvCosts = EnvCosts(),
) -> Config:
    """`given` overrides the settings `kept` from a resumed run. Raises SettingsError if settings conflict."""
    return validated_config(apply_rules(ResolvedSettings(given, family, kept), hardware, costs), costs)


def validated_config(settings: ResolvedSettings, costs: EnvCosts) -> Config:
    config = Config(**settings)
    refuse(conflicts(config, settings.given, costs))
    return config


def apply_rules(s: ResolvedSettings, hardware: Hardware, costs: EnvCosts) -> ResolvedSettings:
    s.force("the device found", device=hardware.device)
    s.set_if_auto("random", seed=secrets.randbelow(2**31))
    s.set_if_auto("local on a CPU, central on a GPU", inference="local" if hardware.device == "cpu" else "central")
    s.set_if_auto(f"{s.spec.name} is {s.spec.training_mode}", async_rl=s.spec.training_mode != "synchronous")
    s.set_if_auto("the env decides it", native_vector_env=False)
    s.set_if_auto("follows policy_mapping and with_pbt", num_policies=default_policy_count(s))
    refuse(list(policy_problems(s, several_agents=costs.agents > 0, hogwild=s.spec.hogwild)))
    _choose_normalization(s)
    if s["critic_obs_keys"]:
        s.set_unless_fixed("the critic has inputs of its own", actor_critic_share_weights=False)
    if s.spec.is_q_learner:
        _choose_epsilon(s)
    if s.spec.uses_replay:
        _choose_replay_settings(s, hardware.ranks)
    choose_sizes(s, hardware, costs)
    s.set_if_auto("the fastest for this device and network", precision=_fastest_precision(s, hardware))
    s.set_if_auto("graph wherever the device has one", update_mode="eager" if hardware.device == "mps" else "graph")
    s.spec.apply_rules(s)
    _choose_loss(s)
    _fit_schedule(s, hardware.ranks)
    if s["teacher"] and (steps := step_limit(s)) < math.inf:
        s.set_unless_fixed("at most half of the run", teacher_steps=min(s["teacher_steps"], math.ceil(steps / 2)))
    return s


def choose_grid_network(s: ResolvedSettings) -> None:
    """For an env that observes a small grid."""
    if not (s["preset"] or s["encoder"]):
        s.set_unless_fixed("the env observes a small grid", encoder_grid_filters=(16,))
        if s["encoder_grid_filters"] and s["optimizer"] == "soap" and s.family not in IMAGE_FAMILIES:
            s.set_unless_fixed("rotating a grid's many features is slow", soap_max_side=256)


def for_policy(config: Config, policy: int, agents: int) -> Config:
    """The settings as one policy's algorithm sees them: its envs are the agents that it controls."""
    seed = derive_seed(config.seed, "policy", policy) if policy else config.seed
    one_rollout = config.spec.batch_is_one_rollout and not config.spec.hogwild
    batch_size = agents * config.rollout if one_rollout else config.batch_size
    return dataclasses.replace(config, num_envs=agents, seed=seed, batch_size=batch_size)


def _choose_normalization(s: ResolvedSettings) -> None:
    """Adapt to the units of the env's actions, pixels and rewards, unless they are known or the user states them."""
    rule = "adapts to the env's units"
    s.set_unless_fixed(rule, center_one_sided_actions=True)
    if s.family == "pixels" and s["preset"] != "benchmark":  # Doom's and Atari's are known to span 0 to 255
        base = defaults(Config) | default_settings(s["preset"], s["algo"], s.family, s["use_rnn"])
        s.set_unless_fixed(rule, stretch_pixels=all(s[name] == base[name] for name in ("pixel_mean", "pixel_scale")))
    known = bool(s["preset"]) or (s.family == "atari" and s["atari_clip_rewards"] is not False)
    stated = s["reward_scale"] != 1 or bool(s.fixed.keys() & {"v_min", "v_max"})
    sees_rewards = s.spec.learns_action_values or s["use_prev_action_reward"]
    s.set_unless_fixed(rule, normalize_rewards=sees_rewards and not (known or stated))
    if s.spec.uses_replay and not known:
        # With value rescaling, the atoms lie close together near 0 and still reach far.
        s.set_unless_fixed(rule, value_rescaling=True, v_min=-400.0, v_max=400.0)


def _choose_epsilon(s: ResolvedSettings) -> None:
    if s.fixed.keys() & {"epsilon_start", "epsilon_final"}:
        s.set_unless_fixed("an epsilon is set", epsilon_ladder=False)
    if s["noisy"] and s.spec.noise_replaces_epsilon:
        s.set_unless_fixed("a noisy network explores by itself", epsilon_ladder=False, epsilon_final=0.0)
        s.set_unless_fixed("a noisy network explores by itself", epsilon_start=s["epsilon_final"])
    if (steps := step_limit(s)) < math.inf and not s["preset"]:
        decay_steps = min(s["epsilon_decay_steps"], math.ceil(steps / 4))
        s.set_unless_fixed("at most a quarter of the run", epsilon_decay_steps=decay_steps)


def _choose_replay_settings(s: ResolvedSettings, ranks: int) -> None:
    if (steps := step_limit(s)) < math.inf and not s["preset"]:
        s.set_unless_fixed("at most a tenth of the run", replay_start=min(s["replay_start"], int(steps / 10 / ranks)))
    if s["distributional"]:
        s.set_unless_fixed("the actors know only expected values", actor_priorities=False)
    if not s["use_rnn"]:
        s.force("there is no recurrent state", burn_in=0)


def _fastest_precision(s: ResolvedSettings, hardware: Hardware) -> str:
    if s.family not in IMAGE_FAMILIES:
        return "fp32"
    if not hardware.bf16:
        return "int16" if hardware.int16 else "fp32"
    # In these cases int16 leaves much of the network in fp32, and bf16 leaves none.
    no_kernel = s["encoder"] or s["layer_norm"] or s["encoder_conv_architecture"] in _PADDED_CONVNETS
    return "int16" if hardware.int16 and not no_kernel else "bf16"


def _fit_schedule(s: ResolvedSettings, ranks: int) -> None:
    """A schedule that the user did not write never overrides what they did."""
    if "schedule" in s.explicit:
        return
    # A recorded one has already been delayed for its batch and divided among its ranks.
    usual, ranks = (s["batch_size"], 1) if "schedule" in s.fixed else (s.table_defaults["batch_size"], ranks)
    if s["schedule"] and ("schedule" not in s.fixed or s.explicit.keys() & _CHANGE_THE_BATCH):
        stages = for_batch_size(s["schedule"], usual, s["batch_size"], s["rollout"], ranks)
        s.force("follows batch_size", schedule=stages)
    others = {*s.explicit, *taken_over(s), *(() if s["reward_info"] else ["reward_info_coeff"])}
    s.force("leaves out what is set in another way", schedule=without(s["schedule"], others))


def _choose_loss(s: ResolvedSettings) -> None:
    s.set_if_auto(f"off for {s.spec.name}", with_vtrace=False, kl_target=0.0)
    wants_kl = any(s.given.get(name) for name in ("kl_loss_coeff", "kl_target"))
    s.set_if_auto("on if kl_loss_coeff or kl_target is given", use_kl_loss=wants_kl)
    s.set_if_auto(
        f"circular_buffer_size times num_epochs, at least {_MIN_TARGET_PERIOD}",
        target_update_every=max(s["circular_buffer_size"] * s["num_epochs"], _MIN_TARGET_PERIOD),
    )
