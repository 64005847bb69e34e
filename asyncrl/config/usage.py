"""Which settings a run reads. A setting that no rule here names is read by every run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.config.context import EnvFamily
from asyncrl.config.fields import specs
from asyncrl.config.policy_settings import PbtSettings
from asyncrl.config.q_settings import (
    Q_ALGORITHMS,
    REPLAY_ALGORITHMS,
    QLearningSettings,
    QNetworkSettings,
    ReplaySettings,
    TargetSettings,
)
from asyncrl.config.settings import ALGORITHMS, ActorCriticSettings, Config, EnvSettings, EvalSettings

if TYPE_CHECKING:
    from asyncrl.core.spaces import Leaf, Spaces

_SCALAR_ONLY = ("al", "pal", "double_pal", "dpp", "residual_dqn", "pqn")
_NO_DOUBLE = {
    "dpp": "takes a soft maximum over all actions",
    "sarsa": "draws its next action",
    "residual_dqn": "has no target network",
}


@dataclass(frozen=True)
class EnvTraits:
    """`spaces` has one entry for each agent."""

    kind: EnvFamily
    spaces: Sequence["Spaces"]

    @property
    def leaves(self) -> list["Leaf"]:
        return [leaf for spaces in self.spaces for leaf in spaces.obs_leaves]


@dataclass(frozen=True)
class Unread:
    """Why a run does not read some settings, and what would make it read them."""

    names: Sequence[str]
    reason: str
    fix: str = "Leave that out."
    switch: str | None = None
    """The setting that turns them on. A user who turned it off is only warned, as Sample Factory's commands do that."""
    harmless: bool = False
    """They only get a warning: Sample Factory's commands pass them, or another machine would read them."""


def unread_settings(config: Config, env: EnvTraits) -> dict[str, Unread]:
    """Each setting that this run does not read, with the most general reason."""
    found: dict[str, Unread] = {}
    for rules in (_algorithm, _actor_critic, _q_learner, _optimizer, _network, _inputs, _policies, _run):
        for rule in rules(config, env):
            for name in rule.names:
                found.setdefault(name, rule)
    return found


def _algorithm(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if c.algo in ALGORITHMS:
        yield Unread(["algo_kwargs"], f"{c.algo} is built in, and not an algorithm of your own", "Use its settings.")
    if c.algo in Q_ALGORITHMS:
        names = [*specs(ActorCriticSettings), "normalize_returns", "actor_critic_share_weights", "initial_stddev"]
        names += ["max_policy_lag", "pbt_optimize_gamma"]
        yield Unread(names, f"only the actor-critics have that, and {c.algo} is a Q learner")
    else:
        names = [*specs(QNetworkSettings), *specs(QLearningSettings)]
        yield Unread(names, f"only the Q learners have that, and {c.algo} is not one")
    if c.algo not in REPLAY_ALGORITHMS:
        names = [*specs(TargetSettings), *specs(ReplaySettings)]
        yield Unread(names, f"only the replay algorithms have that, and {c.algo} is not one")
    if c.algo not in ALGORITHMS:  # it gets the Config, so its loss and heads may read any of the actor-critics' others
        yield Unread(["actor_critic_share_weights"], f"{c.algo} has one encoder and core")
        yield Unread(["pbt_optimize_gamma"], "only a built-in actor-critic's gamma mutates")


def _actor_critic(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if c.algo in Q_ALGORITHMS or c.algo not in ALGORITHMS:
        return
    if c.algo != "appo":
        yield Unread(["appo_form"], f"the algorithm is {c.algo}", "Use --algo appo.")
    if c.algo not in ("appo", "ppo"):
        yield Unread(["ppo_clip_ratio"], f"{c.algo} does not clip its policy loss", "Use --algo appo or ppo.")
    if c.algo == "ppo":
        yield Unread(["with_vtrace", "circular_buffer_size"], "ppo trains on fresh data only", "Use --algo appo.")
    if c.algo in ("a2c", "a3c"):
        yield Unread(["num_epochs", "circular_buffer_size"], f"{c.algo} trains on each step once", "Use --algo ppo.")
    if not c.use_kl_loss:
        names = [name for name in ("kl_loss_coeff", "kl_target") if getattr(c, name)]  # 0 asks for no penalty
        yield Unread(names, "there is no KL penalty", "Add --use_kl_loss.", "use_kl_loss")
    if not (c.algo == "appo" and c.appo_form == "impact") and not (c.use_kl_loss and c.kl_target):
        reason = "there is no target network and no KL weight to adapt"
        yield Unread(["target_update_every"], reason, "Use --algo appo with --appo_form impact.")
    if not c.async_rl:
        yield Unread(["max_policy_lag"], "a synchronous run skips no steps", harmless=True)
    if not any(spaces.continuous_size for spaces in env.spaces):
        yield Unread(["initial_stddev"], f"{c.env} has no Box actions")


def _q_learner(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if c.algo not in Q_ALGORITHMS:
        return
    if c.algo in _SCALAR_ONLY:
        yield Unread(["distributional"], f"{c.algo}'s target is defined on expected values, not on distributions")
    if c.distributional == "c51":
        yield Unread(["huber_delta"], "c51's loss is a cross-entropy")
    else:
        yield Unread(["num_atoms", "v_min", "v_max"], "the network has no atoms", "Use --algo c51 or rainbow.")
    if c.distributional != "iqn":
        yield Unread(["num_quantiles"], "the network has no quantiles", "Use --algo iqn.")
    if c.noisy:
        yield Unread(["action_init_gain"], "a noisy head has starting weights of its own", "Add --noisy=False.")
    else:
        yield Unread(["noisy_sigma"], "the head has no noise", "Add --noisy.", "noisy")
    if c.epsilon_ladder:
        names = ["epsilon_start", "epsilon_final", "epsilon_decay_steps"]
        yield Unread(names, "each env keeps an epsilon of its own", "Add --epsilon_ladder=False.")
    else:
        names = ["epsilon_ladder_base", "epsilon_ladder_span"]
        yield Unread(names, "all envs share one epsilon", "Add --epsilon_ladder.", "epsilon_ladder")
    if c.epsilon_start == c.epsilon_final:
        yield Unread(["epsilon_decay_steps"], f"epsilon stays at {c.epsilon_final:g}", "Give another --epsilon_start.")
    if c.algo == "pqn":
        yield Unread(["target_update_every"], "pqn has no target network")
    else:
        yield from _replay_learner(c)


def _replay_learner(c: Config) -> Iterator[Unread]:
    yield Unread(["num_epochs"], f"{c.algo} reuses steps through its replay", "Set --replay_ratio instead.")
    yield Unread(["gae_lambda"], f"{c.algo}'s returns have no trace", "Set --n_step instead.")
    if c.algo in _NO_DOUBLE:
        yield Unread(["double_q"], f"{c.algo} {_NO_DOUBLE[c.algo]}, so there is no action to pick")
    if c.algo == "residual_dqn":
        yield Unread(["target_update_every"], "residual_dqn has no target network")
    else:
        yield Unread(["residual_grad_scale"], f"the algorithm is {c.algo}", "Use --algo residual_dqn.")
    if c.algo not in ("al", "pal", "double_pal"):
        yield Unread(["gap_weight"], f"the algorithm is {c.algo}", "Use --algo al or pal.")
    if c.algo != "dpp":
        yield Unread(["dpp_form", "dpp_eta"], f"the algorithm is {c.algo}", "Use --algo dpp.")
    if c.dpp_form == "greedy":
        yield Unread(["dpp_eta"], "the greedy form has no temperature", "Give another --dpp_form.")
    if not c.prioritized:
        names = ["priority_alpha", "priority_beta", "priority_beta_final", "priority_max_share", "actor_priorities"]
        yield Unread(names, "the replay is sampled uniformly", "Add --prioritized.", "prioritized")
    if c.sequence_length == 1:
        yield Unread(["priority_max_share"], "each sequence is one step", "Raise --sequence_length.")
    if not c.use_rnn:
        yield Unread(["burn_in", "stored_state"], "the network has no recurrent state", "Add --use_rnn.", "use_rnn")


def _optimizer(c: Config, env: EnvTraits) -> Iterator[Unread]:
    reason = f"the optimiser is {c.optimizer}"
    if c.optimizer in ("rmsprop", "centered_rmsprop"):
        yield Unread(["adam_beta1", "adam_beta2", "adam_eps"], reason, "Add --optimizer adam.")
    else:
        yield Unread(["rmsprop_decay", "rmsprop_eps"], reason, "Add --optimizer rmsprop.")
    if c.optimizer != "soap":
        yield Unread(["soap_max_side", "soap_refresh_every"], reason, "Add --optimizer soap.")
    if not isinstance(c.lr_schedule, str):
        yield Unread(
            ["learning_rate"], "--lr_schedule lists the rates", "Change those, or give --lr_schedule constant."
        )


def _network(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if c.use_rnn:
        yield Unread(["match_rnn_parameters"], "the network has a recurrent core", "Add --use_rnn=False.")
    elif not c.match_rnn_parameters:
        yield Unread(["rnn_type", "rnn_size"], "the network has no recurrent core", "Add --use_rnn.", "use_rnn")
    if c.algo not in Q_ALGORITHMS and not c.use_prev_action_reward:
        reason = "only a Q learner, or a network that sees the previous reward, needs that"
        yield Unread(["normalize_rewards"], reason, "An actor-critic has --normalize_returns.")
    if c.encoder:
        names = ["encoder_conv_architecture", "encoder_conv_mlp_layers", "encoder_mlp_layers"]
        names += ["motion_gain", "color_gain", "patch_mean_gain"]
        yield Unread(names, f"{c.encoder} replaces the built-in encoder", "Pass it options with --encoder_kwargs.")
    else:
        yield Unread(["encoder_kwargs"], "the encoder is the built-in one", "Add --encoder.")
    in_encoder = not c.encoder and (c.encoder_mlp_layers or any(leaf.is_image for leaf in env.leaves))
    in_place_of_core = not c.use_rnn and (c.match_rnn_parameters or c.use_prev_action_reward)
    if not (in_encoder or in_place_of_core or c.q_head_layers):
        yield Unread(["nonlinearity", "layer_norm", "policy_init_gain"], "the network has no built-in hidden layer")


def _inputs(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if env.kind != "atari":
        names = [name for name in specs(EnvSettings) if name.startswith("atari_")]
        yield Unread(names, f"that is for Atari's fast path, and {c.env} is not on it")
    if not any(spaces.continuous_size for spaces in env.spaces):
        yield Unread(["center_one_sided_actions"], f"{c.env} has no Box actions")
    images = [leaf for leaf in env.leaves if leaf.is_image]
    pixels = [leaf for leaf in images if leaf.dtype == "uint8"]
    if not images:
        names = ["encoder_conv_architecture", "encoder_conv_mlp_layers"]
        yield Unread(names, f"{c.env} observes no image", "Set --encoder_mlp_layers instead.")
    if len(images) == len(env.leaves):
        yield Unread(["encoder_mlp_layers"], f"{c.env} observes only images", "Set --encoder_conv_mlp_layers instead.")
    if not pixels:
        names = ["stretch_pixels", "pixel_mean", "pixel_scale", "motion_gain", "color_gain", "patch_mean_gain"]
        yield Unread(names, f"{c.env} observes no uint8 image")
    if all(_frames(leaf) == 1 for leaf in pixels):
        yield Unread(["motion_gain"], f"{c.env} has no frames stacked on the first axis")
    if all(leaf.size == _frames(leaf) * leaf.sides[0] * leaf.sides[1] for leaf in pixels):
        yield Unread(["color_gain"], f"the frames of {c.env} have one channel")
    if sum(not leaf.choices for leaf in env.leaves) == len(pixels):
        yield Unread(["normalize_input"], "pixels and discrete observations have no running statistics", harmless=True)


def _frames(leaf: "Leaf") -> int:
    return leaf.shape[0] if leaf.channels_first or len(leaf.shape) == 4 else 1


def _policies(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if not c.with_pbt:
        names = [name for name in specs(PbtSettings) if name != "with_pbt"]
        yield Unread(names, "population-based training is off", "Add --with_pbt.", "with_pbt")
    if c.self_play != "pool":
        names = ["pool_share", "pool_size", "pool_every_steps"]
        yield Unread(names, "there is no pool of past versions", "Add --self_play=pool.")
    if len(env.spaces) == 1 or c.num_policies == 1 or c.policy_mapping:
        reason = "it takes several agents, several policies and no --policy_mapping"
        yield Unread(["pbt_mix_policies_in_one_env"], reason, harmless=True)


def _run(c: Config, env: EnvTraits) -> Iterator[Unread]:
    if not c.eval_every_steps:
        names = [name for name in specs(EvalSettings) if name != "eval_every_steps"]
        yield Unread(names, "it does not evaluate while it trains", "Add --eval_every_steps.", "eval_every_steps")
    if c.eval_frames:
        yield Unread(["eval_episodes"], "--eval_frames sets the length of an evaluation", "Give one of the two.")
    if not c.with_wandb:
        names = ["wandb_project", "wandb_user", "wandb_group", "wandb_tags"]
        yield Unread(names, "nothing is sent to Weights & Biases", "Add --with_wandb.", harmless=True)
    if not c.experiment:
        yield Unread(["restart_behavior"], "each unnamed run gets a new folder", "Add --experiment.", harmless=True)
    if c.inference == "local":
        reason = "each rollout worker runs the network itself"
        yield Unread(["policy_workers_per_policy"], reason, "Add --inference central.", harmless=True)
    if c.serial_mode:
        yield Unread(["set_workers_cpu_affinity"], "there are no worker processes", harmless=True)
    elif c.algo == "a3c":
        yield Unread(["learner_threads"], "each a3c replica trains on one thread", harmless=True)
