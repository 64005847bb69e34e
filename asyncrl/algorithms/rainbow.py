"""Rainbow (Hessel et al. 2018): six extensions of DQN together."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.dqn import DQN

# As released by Kai Arulkumaran.
_PUBLISHED = (
    replay.PUBLISHED_C51
    | replay.HIDDEN_LAYER_IN_HEAD
    | {
        "replay_start": 20_000,
        "target_update_every": 2000,
        "learning_rate": 6.25e-5,
        "adam_eps": 1.5e-4,
        "noisy_sigma": 0.1,
    }
)

RAINBOW = DQN.derive(
    name="rainbow",
    help="Double, dueling, n-step, prioritised, noisy and C51 together",
    defining_settings={
        "double_q": True,
        "dueling": True,
        "n_step": 3,
        "prioritized": True,
        "priority_alpha": 0.5,
        "noisy": True,
        "distributional": "c51",
    },
    defaults=replay.replay_defaults(_PUBLISHED, data_efficient={"n_step": 20}),
)
SPECS = [RAINBOW]
