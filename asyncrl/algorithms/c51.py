"""C51 (Bellemare et al. 2017): DQN on a categorical distribution of the return."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.dqn import DQN

C51 = DQN.derive(
    name="c51",
    help="DQN on a distribution of returns over fixed atoms",
    defining_settings={"distributional": "c51"},
    defaults=replay.replay_defaults(replay.PUBLISHED_C51),
)
SPECS = [
    C51,
    C51.derive(
        name="double_c51",
        help="C51 with the double target",
        defining_settings=C51.defining_settings | {"double_q": True},
    ),
]
