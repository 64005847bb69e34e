"""IQN (Dabney et al. 2018): DQN on sampled quantiles of the return."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import table
from asyncrl.algorithms.dqn import DQN

# As released in DQN Zoo.
_PUBLISHED = replay.PUBLISHED_C51 | replay.HIDDEN_LAYER_IN_HEAD | {"learning_rate": 5e-5, "max_grad_norm": 0.0}

IQN = DQN.derive(
    name="iqn",
    help="DQN on the quantiles of the return",
    defining_settings={"distributional": "iqn"},
    defaults=replay.replay_defaults(_PUBLISHED, reference=table({"replay_start": 20_000})),
)
SPECS = [IQN]
