"""C51 (Bellemare et al. 2017): DQN on a categorical distribution of the return."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.dqn import DQN

C51 = DQN.variant(
    name="c51",
    help="DQN on a distribution of returns over fixed atoms",
    components={"distributional": "c51"},
    defaults=replay.replay_defaults(replay.PUBLISHED_C51),
)
SPECS = [
    C51,
    C51.variant(name="double_c51", help="C51 with the double target", components=C51.components | {"double_q": True}),
]
