"""Settings that are valid one by one, but do not go together."""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config.context import EnvCosts
from asyncrl.config.defaults import has_horizon
from asyncrl.config.schedule import taken_over
from asyncrl.config.settings import KL_ADAPTIVE, Config


def conflicts(config: Config, given: Mapping[str, Any], costs: EnvCosts) -> list[str]:
    """One message for each conflict. `given` has the values that the user wrote."""
    c, problems = config, []
    if c.spec.learns_action_values and c.v_min >= c.v_max:
        problems.append(f"--v_min={c.v_min:g} must be below --v_max={c.v_max:g}.")
    if c.distributional == "iqn" and c.spec.objective == "soft_actor_critic":
        problems.append(f"{c.algo}'s critics have no quantiles. Give --distributional c51 or none.")
    if c.spec.uses_replay:
        problems += _replay_conflicts(c)
    problems += _size_conflicts(c, {} if costs.on_device else given, costs.width)
    if costs.on_device and (c.spec.hogwild or c.num_policies > 1 or c.self_play == "pool" or c.policy_mapping):
        problems.append(
            f"{c.env} is a tensor env, which one learner steps in its own process. "
            "Train one policy, with any algorithm but a3c, and without PBT, a pool or --policy_mapping."
        )
    problems += [*_placement_conflicts(c), *_schedule_conflicts(c)]
    if given.get("lr_schedule") == "linear_decay" and not has_horizon(vars(c)):
        problems.append(
            "--lr_schedule=linear_decay needs an end to decay towards. "
            "Add --train_for_steps, --train_for_frames or --train_for_seconds."
        )
    if c.lr_schedule in KL_ADAPTIVE:
        problems += _adaptive_rate_conflicts(c)
    if c.critic_obs_keys and c.actor_critic_share_weights and c.spec.objective == "actor_critic":
        problems.append(
            "With --critic_obs_keys the critic needs a network of its own. Give --actor_critic_share_weights=False."
        )
    if c.wide_aspect_ratio:
        problems.append("Doom is drawn at 4:3 only. Leave out --wide_aspect_ratio.")
    return problems


def _adaptive_rate_conflicts(c: Config) -> Iterator[str]:
    if c.spec.objective != "actor_critic" or c.spec.batch_is_one_rollout:
        yield (
            f"--lr_schedule={c.lr_schedule} follows the KL divergence between a policy and the older one that acted, "
            f"and {c.algo} has no such pair. Use another schedule, or --algo appo, ppo or impala."
        )
    if c.lr_adaptive_min > c.lr_adaptive_max:
        yield f"--lr_adaptive_min={c.lr_adaptive_min:g} must not be above --lr_adaptive_max={c.lr_adaptive_max:g}."


def _schedule_conflicts(c: Config) -> Iterator[str]:
    for name, flag in taken_over(vars(c)).items():
        if any(name in changes for _, changes in c.schedule):
            yield f"--schedule and {flag} would both change {name}. Leave it out of --schedule."
    if not c.reward_info and any("reward_info_coeff" in changes for _, changes in c.schedule):
        yield "--schedule changes reward_info_coeff, but nothing is added to the reward. Add --reward_info."
    for size in (changes.get("batch_size", 0) for _, changes in c.schedule):
        if size % c.rollout:
            yield f"The batch_size of {size} in --schedule must be a multiple of --rollout={c.rollout}."


def _replay_conflicts(c: Config) -> Iterator[str]:
    length, stride = c.sequence_length, c.sequence_length - c.sequence_overlap
    if c.actor_priorities and c.distributional:
        yield (
            "The actors know only expected values, and a distribution's priority is its loss. "
            "Leave out --actor_priorities or --distributional."
        )
    if stride < 1:
        yield f"--sequence_overlap={c.sequence_overlap} must be less than --sequence_length={length}."
    if c.batch_size % length:
        yield (
            f"--batch_size={c.batch_size} counts timesteps, so it must be a multiple of --sequence_length={length}. "
            f"For {c.batch_size} sequences, give {c.batch_size * length}."
        )
    if c.use_rnn and c.stored_state and stride > 0 and stride % c.rollout:
        yield (
            f"State is stored once every --rollout={c.rollout} timesteps, so sequences must start a multiple of that "
            f"apart, and --sequence_length minus --sequence_overlap is {stride}. Give --rollout={stride}."
        )


def _size_conflicts(c: Config, given: Mapping[str, Any], width: int) -> Iterator[str]:
    if c.spec.data_source == "circular_buffer" and c.batch_size % c.rollout:
        nearest_valid = max(round(c.batch_size / c.rollout), 1) * c.rollout
        yield f"--batch_size={c.batch_size} must be a multiple of --rollout={c.rollout}, such as {nearest_valid}."
    if "num_envs" in given and not 0 <= c.num_envs - given["num_envs"] < width:
        yield (
            f"--num_envs={given['num_envs']} is not {c.num_workers} workers times "
            f"--num_envs_per_worker={c.num_envs_per_worker}. Give only one of the two."
        )
    if c.num_workers > c.num_envs // width:
        envs = f"{c.num_envs} envs" if width == 1 else f"{c.num_envs // width} vector envs of {width}"
        yield f"--num_workers={c.num_workers} is more than the {envs}. Lower it or raise --num_envs."


def _placement_conflicts(c: Config) -> Iterator[str]:
    if c.spec.training_mode == "synchronous" and c.async_rl:
        yield f"{c.algo} is synchronous, so --async_rl must be off. Or use --algo {c.spec.alternative}."
    if c.spec.hogwild and not c.async_rl:
        yield f"{c.algo} is asynchronous, so --async_rl must be on. Or use --algo {c.spec.alternative}."
    if c.spec.hogwild and (c.device != "cpu" or c.inference != "local"):
        yield (
            f"Each {c.algo} worker acts and trains on a CPU core. "
            "Leave out --device and --inference, or use --algo impala."
        )
