"""The settings and defaults that the actor-critics share."""

from dataclasses import dataclass

from asyncrl.algorithms.common.tables import DOOM_GUIDANCE, NATURE_CNN, SOAP, SOAP_ON_ATARI, table
from asyncrl.config.context import Settings
from asyncrl.config.fields import AUTO, setting, settings_of


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings:
    """Actor-critics"""

    appo_form: str = setting(
        "impact",
        "The denominator of appo's probability ratio: a target network (impact) or the behaviour policy (clipped).",
        choices=("impact", "clipped"),
    )
    circular_buffer_size: int = setting(
        1, "Number of batches in the circular buffer, which are trained on in turn (IMPACT's N).", low=1
    )
    with_vtrace: bool = setting(AUTO, "Use V-trace instead of GAE. auto is on for impala and for appo's impact form.")
    ppo_clip_ratio: float = setting(
        0.3, "PPO's clip range: how far the probability ratio may move from 1 before it is clipped.", low=1e-6
    )
    ppo_clip_value: float = setting(
        0.0,
        "PPO's value clip range: how far the value may move from the behaviour policy's. 0 disables value clipping.",
        low=0,
    )
    normalize_advantages: bool = setting(True, "Standardise the advantages of each batch.")
    center_advantages: bool = setting(
        False, "Without normalize_advantages, still subtract each batch's mean advantage."
    )
    value_loss_coeff: float = setting(0.5, "Weight of the value loss, which is the squared error.", low=0)
    exploration_loss: str = setting(
        "entropy",
        "The exploration term: an entropy bonus, or a penalty on the symmetric KL divergence from a uniform policy.",
        choices=("entropy", "symmetric_kl"),
    )
    exploration_loss_coeff: float = setting(0.003, "Weight of the exploration loss.", low=0)
    use_kl_loss: bool = setting(
        AUTO,
        "Add a KL penalty to the loss. auto is on for appo without images or a preset, and if kl_loss_coeff or "
        "kl_target is given.",
    )
    kl_loss_coeff: float = setting(1.0, "Initial weight of the KL penalty.", low=0)
    kl_target: float = setting(
        AUTO,
        "Target KL divergence of the adaptive KL penalty. 0 keeps the weight fixed. auto is 0.02 for appo "
        "without images or a preset, else 0.01 for its impact form, else 0.",
        low=0,
    )


ACTOR_CRITIC_SETTINGS = frozenset(
    {
        *settings_of(ActorCriticSettings),
        *("normalize_returns", "actor_critic_share_weights", "initial_stddev", "max_policy_lag"),
        *("adaptive_stddev", "critic_obs_keys"),
        *("num_epochs", "gae_lambda", "target_update_every", "pbt_optimize_gamma"),
    }
    - {"appo_form", "ppo_clip_ratio"}
)

TUNED = table(
    images={"exploration_loss_coeff": 0.005, "train_for_steps": 10_000_000},
    vectors={"actor_critic_share_weights": False, "learning_rate": 1e-3, "max_grad_norm": 1.0, "ppo_clip_ratio": 0.2},
    doom={"use_rnn": True, "gamma": 0.98, "gae_lambda": 0.9, "value_loss_coeff": 1.0, "train_for_steps": 25_000_000},
    atari=SOAP_ON_ATARI
    | {
        "rollout": 16,
        "gae_lambda": 0.8,
        "learning_rate": 5e-4,
        "max_grad_norm": 1.0,
        # Most small batches have no reward. Standardising their noise makes the policy deterministic too early.
        "normalize_advantages": False,
        "exploration_loss_coeff": 0.002,
    },
    # Once a task is solved its advantages are noise. Standardising that noise would move the policy away again.
    discrete={"normalize_advantages": False, "exploration_loss_coeff": 0.001, "train_for_steps": 500_000},
    continuous={
        "encoder_mlp_layers": (128, 128),
        "initial_stddev": 0.6,
        "exploration_loss_coeff": 0.0,
        "train_for_steps": 1_000_000,
    },
)
ADAM_FOR_RNN = table(vectors={"optimizer": "adam"})
"""Without momentum, a recurrent core does not learn to remember from small batches."""

PPO_AND_APPO_ON_DOOM: Settings = {
    "learning_rate": 5e-4,
    "lr_schedule": "linear_decay",
    "exploration_loss_coeff": 0.01,
}
# Once an agent runs and aims, it gains from a longer horizon and from less noise in its actions and its gradients.
GUIDED_STAGES: dict[int, Settings] = {
    300_000: {"batch_size": 512, "exploration_loss_coeff": 0.01, "reward_info_coeff": 0.6},
    600_000: {"gamma": 0.99, "gae_lambda": 0.85, "exploration_loss_coeff": 0.005, "reward_info_coeff": 0.4},
    1_500_000: {"batch_size": 1024, "reward_info_coeff": 0.25},
}
GUIDED: Settings = {
    **DOOM_GUIDANCE,
    **SOAP,
    "batch_size": 256,
    "learning_rate": 1e-3,
    "lr_schedule": "linear_decay",
    "gae_lambda": 0.8,  # a bonus comes at once
    "exploration_loss_coeff": 0.02,  # with less, the heads for moving and strafing settle before the agent can see
    "schedule": tuple(GUIDED_STAGES.items()),
}

# Petrenko et al. 2020, as released in Sample Factory 2.
_SAMPLE_FACTORY: Settings = {
    "appo_form": "clipped",
    "batch_size": 1024,
    "learning_rate": 1e-4,
    "ppo_clip_ratio": 0.1,
    "ppo_clip_value": 1.0,
    "action_init_gain": 1.0,
    "rnn_size": 512,
}
SAMPLE_FACTORY_DOOM: Settings = _SAMPLE_FACTORY | {
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": (512,),
    "encoder_mlp_layers": (128, 128),
    "nonlinearity": "elu",
    "use_rnn": True,
    "ppo_clip_value": 0.2,
    "exploration_loss": "symmetric_kl",
    "exploration_loss_coeff": 0.001,
}
BENCHMARK = table(_SAMPLE_FACTORY | {"train_for_steps": 1_000_000}, images=NATURE_CNN, doom=SAMPLE_FACTORY_DOOM)

UNNORMALIZED: Settings = {
    "normalize_advantages": False,
    "normalize_input": False,
    "normalize_returns": False,
    "gae_lambda": 1.0,
    "exploration_loss_coeff": 0.01,
    "rnn_type": "lstm",
    "rnn_size": 256,
    "train_for_steps": 10_000_000,
}
"""What the published IMPALA, A2C and A3C have in common."""
