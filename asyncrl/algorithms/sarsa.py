"""SARSA from a replay buffer: DQN that bootstraps from an epsilon-greedy action."""

from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.spec import Unused
from asyncrl.ops.q_targets import QTarget

SPECS = [
    DQN.derive(
        name="sarsa",
        help="DQN that bootstraps from an epsilon-greedy action",
        unused={"double_q": Unused("it samples its next action")},
        q_target=QTarget(epsilon_greedy=True),
    )
]
