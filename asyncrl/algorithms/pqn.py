"""PQN (Gallici et al. 2024): one rollout from every env, then epochs of regression on its Q(lambda) returns."""

from asyncrl.algorithms.common import q_learning as common
from asyncrl.algorithms.common.tables import merge, table
from asyncrl.algorithms.spec import AlgorithmSpec

_TUNED = table(
    {"num_envs": 32, "rollout": 32, "batch_size": 128},
    images={"num_epochs": 2},
    vectors={"num_epochs": 4, "train_for_steps": 500_000},
)
# As released in PureJaxQL, for Atari and for CartPole.
_PUBLISHED = common.NATURE | {
    "num_envs": 128,
    "batch_size": 128,
    "num_epochs": 2,
    "optimizer": "radam",
    "learning_rate": 2.5e-4,
    "adam_eps": 1e-8,
    "epsilon_final": 0.001,
    "epsilon_decay_steps": 5_000_000,
}
_REFERENCE = table(
    _PUBLISHED | {"eval_epsilon": 0.0},
    vectors={
        "num_envs": 32,
        "rollout": 64,
        "num_epochs": 4,
        "learning_rate": 1e-4,
        "lr_schedule": "linear_decay",
        "gae_lambda": 0.95,
        "reward_scale": 0.1,
        "epsilon_final": 0.2,
        "epsilon_decay_steps": 100_000,
        "train_for_steps": 500_000,
    },
)

PQN = AlgorithmSpec(
    name="pqn",
    help="Synchronous Q(lambda) with layer norm, and no replay or target network",
    implementation="asyncrl.learners.pqn:Pqn",
    objective="q_learning",
    data_source="epochs",
    training_mode="synchronous",
    alternative="dqn",
    continuous_actions=False,
    settings=common.Q_SETTINGS | {"num_epochs", "gae_lambda"},
    unused=common.NOT_DISTRIBUTIONAL | common.NO_TARGET_NETWORK,
    defining_settings={"layer_norm": True, "gae_lambda": 0.65, "huber_delta": 0.0},
    defaults={
        None: merge(common.TUNED, _TUNED),
        "reference": _REFERENCE,
        "benchmark": table(_PUBLISHED | common.BENCHMARK),
    },
)
SPECS = [PQN]
