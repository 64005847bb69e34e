"""Which settings a run uses. A setting that no algorithm's spec and no rule here names is used by every run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.config.context import EnvFamily
from asyncrl.config.env_settings import EnvSettings, EvalSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.policy_settings import PbtSettings
from asyncrl.config.settings import KL_ADAPTIVE, Config
from asyncrl.core.errors import listed
from asyncrl.core.plugins import BUILT_IN_CORES

if TYPE_CHECKING:
    from asyncrl.core.spaces import Leaf, Spaces

_MAX_SUGGESTED_ALGORITHMS = 3


@dataclass(frozen=True)
class EnvTraits:
    """`spaces` has one entry for each agent."""

    family: EnvFamily
    spaces: Sequence["Spaces"]
    guided: bool = False
    """Whether it offers the labels and bonuses that an algorithm's `guided_defaults` name."""

    @property
    def leaves(self) -> list["Leaf"]:
        return [leaf for spaces in self.spaces for leaf in spaces.obs_leaves]


@dataclass(frozen=True)
class UnusedRule:
    """Why a run does not use some settings, and what would make it use them."""

    names: Sequence[str]
    reason: str
    fix: str = "Leave that out."
    switch: str | None = None
    """The setting that enables `names`. Turning it off explicitly, as Sample Factory's commands do, only warns."""
    harmless: bool = False
    """Warn instead of failing: Sample Factory's commands pass these settings, or another machine would use them."""


def unused_settings(config: Config, env: EnvTraits) -> dict[str, UnusedRule]:
    """Each setting that this run does not use, with the most general reason."""
    found: dict[str, UnusedRule] = {}
    of_learner = _algorithm, _actor_critic, _q_learner, _replay, _optimizer
    for rules in (*of_learner, _network, _inputs, _extensions, _policies, _run):
        for rule in rules(config, env):
            for name in rule.names:
                found.setdefault(name, rule)
    return found


def _algorithm(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not (c.spec.objective == "actor_critic" and c.spec.batch_is_multiple_of_rollout):
        yield UnusedRule(["schedule"], f"{c.algo} cannot change its settings as it goes", "Use --algo appo or impala.")
    for name, (reason, fix) in {**c.spec.unused, **c.spec.unused_when(c)}.items():
        yield UnusedRule([name], f"the algorithm is {c.algo}, and {reason}", fix)
    read = c.spec.settings_read
    if "algo_kwargs" not in read:
        yield UnusedRule(
            ["algo_kwargs"], f"{c.algo} is built in, and not an algorithm of your own", "Use its settings."
        )
    readers: dict[str, list[str]] = {}
    for spec in ALGORITHMS.values():
        for name in spec.settings_read - read:
            readers.setdefault(name, []).append(spec.name)
    for name in filter(readers.__contains__, settings_of(Config)):  # in the order of --help
        algorithms = readers[name]
        if len(algorithms) <= _MAX_SUGGESTED_ALGORITHMS:
            yield UnusedRule([name], f"the algorithm is {c.algo}", f"Use --algo {listed(algorithms, 'or')}.")
        else:
            yield UnusedRule([name], f"only {_category(algorithms)} have that, and {c.algo} is not one")


def _category(algorithms: list[str]) -> str:
    found = [ALGORITHMS[name] for name in algorithms]
    if all(spec.uses_replay for spec in found):
        return "replay algorithms"
    if all(spec.learns_action_values for spec in found):
        return "Q learners"
    return "other algorithms" if any(spec.is_q_learner for spec in found) else "actor-critics"


def _actor_critic(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if c.spec.objective != "actor_critic":
        return
    if not c.use_kl_loss:
        names = [name for name in ("kl_loss_coeff", "kl_target") if getattr(c, name)]  # 0 asks for no penalty
        yield UnusedRule(names, "there is no KL penalty", "Add --use_kl_loss.", "use_kl_loss")
    if not c.spec.has_target_network(c) and not (c.use_kl_loss and c.kl_target):
        reason = "there is no target network and no KL weight to adapt"
        yield UnusedRule(["target_update_every"], reason, "Use --algo appo with --appo_form impact.")
    if c.normalize_advantages:
        yield UnusedRule(["center_advantages"], "the advantages are standardised", "Add --normalize_advantages=False.")
    if not c.async_rl:
        yield UnusedRule(["max_policy_lag"], "a synchronous run skips no steps", harmless=True)
    if not any(spaces.continuous_size for spaces in env.spaces):
        yield UnusedRule(["initial_stddev", "adaptive_stddev"], f"{c.env} has no Box actions")


def _q_learner(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not c.spec.is_q_learner:
        return
    if c.distributional == "c51":
        yield UnusedRule(["huber_delta"], "c51's loss is a cross-entropy")
    else:
        yield UnusedRule(["num_atoms", "v_min", "v_max"], "the network has no atoms", "Use --algo c51 or rainbow.")
    if c.distributional != "iqn":
        yield UnusedRule(["num_quantiles"], "the network has no quantiles", "Use --algo iqn.")
    if c.noisy:
        yield UnusedRule(["action_init_gain"], "a noisy head has starting weights of its own", "Add --noisy=False.")
    else:
        yield UnusedRule(["noisy_sigma"], "the head has no noise", "Add --noisy.", "noisy")
    if c.epsilon_ladder:
        names = ["epsilon_start", "epsilon_final", "epsilon_decay_steps"]
        yield UnusedRule(names, "each env keeps an epsilon of its own", "Add --epsilon_ladder=False.")
    else:
        names = ["epsilon_ladder_base", "epsilon_ladder_span"]
        yield UnusedRule(names, "all envs share one epsilon", "Add --epsilon_ladder.", "epsilon_ladder")
    if c.epsilon_start == c.epsilon_final:
        yield UnusedRule(
            ["epsilon_decay_steps"], f"epsilon stays at {c.epsilon_final:g}", "Give another --epsilon_start."
        )


def _replay(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not c.spec.uses_replay:
        return
    if not c.prioritized:
        names = ["priority_alpha", "priority_beta", "priority_beta_final", "priority_max_share", "actor_priorities"]
        yield UnusedRule(names, "the replay is sampled uniformly", "Add --prioritized.", "prioritized")
    if c.sequence_length == 1:
        yield UnusedRule(["priority_max_share"], "each sequence is one step", "Raise --sequence_length.")
    if not c.use_rnn:
        yield UnusedRule(["burn_in", "stored_state"], "the network has no recurrent state", "Add --use_rnn.", "use_rnn")


def _optimizer(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    reason = f"the optimiser is {c.optimizer}"
    if c.optimizer in ("rmsprop", "centered_rmsprop"):
        yield UnusedRule(["adam_beta1", "adam_beta2", "adam_eps"], reason, "Add --optimizer adam.")
    else:
        yield UnusedRule(["rmsprop_decay", "rmsprop_eps"], reason, "Add --optimizer rmsprop.")
    if c.optimizer != "soap":
        yield UnusedRule(["soap_max_side", "soap_refresh_every"], reason, "Add --optimizer soap.")
    if c.lr_schedule not in KL_ADAPTIVE:
        names = ["lr_schedule_kl_threshold", "lr_adaptive_min", "lr_adaptive_max"]
        yield UnusedRule(names, "the learning rate does not adapt", "Add --lr_schedule kl_adaptive_epoch.")
    if not isinstance(c.lr_schedule, str):
        yield UnusedRule(
            ["learning_rate"], "--lr_schedule lists the rates", "Change those, or give --lr_schedule constant."
        )


def _network(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if c.use_rnn:
        yield UnusedRule(["match_rnn_parameters"], "the network has a recurrent core", "Add --use_rnn=False.")
    elif not c.match_rnn_parameters:
        names = ["rnn_type", "rnn_size", "rnn_num_layers", "rnn_window", "rnn_kwargs"]
        yield UnusedRule(names, "the network has no recurrent core", "Add --use_rnn.", "use_rnn")
    if c.rnn_type != "transformer":
        yield UnusedRule(["rnn_window"], f"the core is {c.rnn_type}", "Add --rnn_type transformer.")
    if c.rnn_type in BUILT_IN_CORES:
        yield UnusedRule(["rnn_kwargs"], f"the core, {c.rnn_type}, is built in", "Name your own with --rnn_type.")
    if not c.spec.learns_action_values and not c.use_prev_action_reward:
        reason = "only a Q learner, sac, or a network that sees the previous reward, needs that"
        yield UnusedRule(["normalize_rewards"], reason, "An actor-critic has --normalize_returns.")
    if c.encoder:
        names = ["encoder_conv_architecture", "encoder_conv_mlp_layers", "encoder_mlp_layers", "encoder_grid_filters"]
        names += ["motion_gain", "color_gain", "patch_mean_gain"]
        yield UnusedRule(names, f"{c.encoder} replaces the built-in encoder", "Pass it options with --encoder_kwargs.")
    else:
        yield UnusedRule(["encoder_kwargs"], "the encoder is the built-in one", "Add --encoder.")
    in_encoder = not c.encoder and (c.encoder_mlp_layers or _grids(c, env) or any(x.is_image for x in env.leaves))
    if not (in_encoder or c.encoder):
        yield UnusedRule(["predict_info"], "the encoder has no layers to train", "Give --encoder_mlp_layers.")
    in_place_of_core = not c.use_rnn and (c.match_rnn_parameters or c.use_prev_action_reward)
    if not (in_encoder or in_place_of_core or c.q_head_layers):
        yield UnusedRule(["nonlinearity", "layer_norm", "policy_init_gain"], "the network has no built-in hidden layer")


def _inputs(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if env.family != "atari":
        names = [name for name in settings_of(EnvSettings) if name.startswith("atari_")]
        yield UnusedRule(names, f"that is for the built-in Atari envs, and {c.env} is not one")
    if not any(spaces.continuous_size for spaces in env.spaces):
        yield UnusedRule(["center_one_sided_actions"], f"{c.env} has no Box actions")
    images = [leaf for leaf in env.leaves if leaf.is_image]
    pixels = [leaf for leaf in images if leaf.dtype == "uint8"]
    if not images:
        names = ["encoder_conv_architecture", "encoder_conv_mlp_layers"]
        yield UnusedRule(names, f"{c.env} observes no image", "Set --encoder_mlp_layers instead.")
    if len(images) == len(env.leaves):
        yield UnusedRule(
            ["encoder_mlp_layers"], f"{c.env} observes only images", "Set --encoder_conv_mlp_layers instead."
        )
    if not pixels:
        names = ["stretch_pixels", "pixel_mean", "pixel_scale", "motion_gain", "color_gain", "patch_mean_gain"]
        yield UnusedRule(names, f"{c.env} observes no uint8 image")
    if all(_frames(leaf) == 1 for leaf in pixels):
        yield UnusedRule(["motion_gain"], f"{c.env} has no frames stacked on the first axis")
    if all(leaf.size == _frames(leaf) * leaf.sides[0] * leaf.sides[1] for leaf in pixels):
        yield UnusedRule(["color_gain"], f"the frames of {c.env} have one channel")
    if not any(leaf.grid for leaf in env.leaves):
        yield UnusedRule(["encoder_grid_filters"], f"{c.env} observes no small grid")
    if sum(not leaf.choices for leaf in env.leaves) == len(pixels) and not _grids(c, env):
        reason = "pixels and discrete observations have no running statistics"
        yield UnusedRule(["normalize_input"], reason, harmless=True)


def _grids(c: Config, env: EnvTraits) -> list["Leaf"]:
    return [leaf for leaf in env.leaves if c.grid_of(leaf)]


def _frames(leaf: "Leaf") -> int:
    return leaf.shape[0] if leaf.channels_first or len(leaf.shape) == 4 else 1


def _extensions(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not c.intrinsic_reward:
        yield UnusedRule(["intrinsic_reward_coeff"], "there is no intrinsic reward", "Add --intrinsic_reward rnd.")
    if not any(leaf.is_image for leaf in env.leaves):
        yield UnusedRule(["augment"], f"{c.env} observes no image to shift")
    if not c.augment:
        yield UnusedRule(["augment_pixels"], "images are not augmented", "Add --augment random_shift.")
    if not c.predict_info:
        yield UnusedRule(["predict_info_coeff"], "there is nothing to predict", "Add --predict_info.")
    if not c.reward_info:
        yield UnusedRule(["reward_info_coeff"], "nothing is added to the reward", "Add --reward_info.")
    if not c.teacher:
        yield UnusedRule(["teacher_coeff", "teacher_steps"], "there is no teacher", "Add --teacher.")
    if not c.extensions:
        yield UnusedRule(["extension_kwargs"], "there is no custom extension", "Add --extensions.")


def _policies(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not c.with_pbt:
        names = [name for name in settings_of(PbtSettings) if name != "with_pbt"]
        yield UnusedRule(names, "population-based training is off", "Add --with_pbt.", "with_pbt")
    if c.self_play != "pool":
        names = ["pool_share", "pool_size", "pool_every_steps"]
        yield UnusedRule(names, "there is no pool of past versions", "Add --self_play=pool.")
    if len(env.spaces) == 1 or c.num_policies == 1 or c.policy_mapping:
        reason = "it takes several agents, several policies and no --policy_mapping"
        yield UnusedRule(["pbt_mix_policies_in_one_env"], reason, harmless=True)


def _run(c: Config, env: EnvTraits) -> Iterator[UnusedRule]:
    if not c.eval_every_steps:
        names = [name for name in settings_of(EvalSettings) if name != "eval_every_steps"]
        yield UnusedRule(names, "it does not evaluate while it trains", "Add --eval_every_steps.", "eval_every_steps")
    if c.eval_frames:
        yield UnusedRule(["eval_episodes"], "--eval_frames sets the length of an evaluation", "Give one of the two.")
    if not c.with_wandb:
        names = ["wandb_project", "wandb_user", "wandb_group", "wandb_tags"]
        yield UnusedRule(names, "nothing is sent to Weights & Biases", "Add --with_wandb.", harmless=True)
    if not c.experiment:
        yield UnusedRule(["restart_behavior"], "each unnamed run gets a new folder", "Add --experiment.", harmless=True)
    if c.inference == "local":
        reason = "each rollout worker runs the network itself"
        yield UnusedRule(["policy_workers_per_policy"], reason, "Add --inference central.", harmless=True)
    if c.serial_mode:
        yield UnusedRule(["set_workers_cpu_affinity"], "there are no worker processes", harmless=True)
    elif c.spec.hogwild:
        yield UnusedRule(["learner_threads"], f"each {c.algo} worker trains on one thread", harmless=True)
