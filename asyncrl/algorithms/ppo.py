"""PPO (Schulman et al. 2017): one rollout from every env, then epochs of shuffled minibatches."""

from asyncrl.algorithms.common import actor_critic as common
from asyncrl.algorithms.common.tables import NATURE_CNN, SOAP, merge, table
from asyncrl.algorithms.spec import AlgorithmSpec, Unused
from asyncrl.config.context import Settings

_ON_CONTINUOUS: Settings = SOAP | {
    # With fewer envs, more noise or a lower lambda, a robot that falls early learns to crawl on its back.
    "num_envs": 64,
    "rollout": 64,
    "initial_stddev": 0.3,
    "exploration_loss_coeff": 0.002,
    "nonlinearity": "elu",
    "batch_size": 1024,  # `choose_sizes` doubles it, for the 64 envs
    "num_epochs": 4,
    "train_for_steps": 2_000_000,
}
_TUNED = table(
    images={"batch_size": 256, "num_epochs": 2, "ppo_clip_ratio": 0.2},
    doom=common.PPO_AND_APPO_ON_DOOM,
    discrete={"batch_size": 256, "num_epochs": 4},
    continuous=_ON_CONTINUOUS,
)
# As released in ChainerRL, for Atari and for MuJoCo.
_REFERENCE = table(
    {"normalize_returns": False, "adam_eps": 1e-5, "value_loss_coeff": 1.0, "max_grad_norm": 0.5},
    images=NATURE_CNN
    | {
        "num_envs": 8,
        "rollout": 128,
        "num_epochs": 4,
        "batch_size": 256,
        "ppo_clip_ratio": 0.1,
        "learning_rate": 2.5e-4,
        "rnn_size": 512,
        "lr_schedule": "linear_decay",
        "exploration_loss_coeff": 0.01,
        "train_for_steps": 10_000_000,
    },
    vectors={
        "actor_critic_share_weights": False,
        "num_envs": 1,
        "rollout": 2048,
        "num_epochs": 10,
        "batch_size": 64,
        "ppo_clip_ratio": 0.2,
        "learning_rate": 3e-4,
        "exploration_loss_coeff": 0.0,
        "gamma": 0.995,
        "gae_lambda": 0.97,
        "train_for_steps": 2_000_000,
    },
)

PPO = AlgorithmSpec(
    name="ppo",
    help="Synchronous, with epochs of clipped minibatch updates",
    implementation="asyncrl.learners.ppo:Ppo",
    objective="actor_critic",
    data_source="epochs",
    training_mode="synchronous",
    alternative="appo",
    settings=common.ACTOR_CRITIC_SETTINGS | {"ppo_clip_ratio"},
    unused=dict.fromkeys(
        ("with_vtrace", "circular_buffer_size"), Unused("it trains on fresh data only", "Use --algo appo.")
    ),
    defaults={None: merge(common.TUNED, _TUNED), "reference": _REFERENCE, "benchmark": common.BENCHMARK},
    rnn_defaults={None: common.ADAM_FOR_RNN},
)
SPECS = [PPO]
