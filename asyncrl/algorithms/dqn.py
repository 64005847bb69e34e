"""DQN (Mnih et al. 2015) and Double DQN (van Hasselt et al. 2016). The other replay algorithms are their variants."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.spec import AlgorithmSpec, Unused

DQN = AlgorithmSpec(
    name="dqn",
    help="Q-learning from a replay buffer, against a target network",
    implementation="asyncrl.learners.dqn:Dqn",
    objective="q_learning",
    data_source="replay",
    training_mode="asynchronous",
    continuous_actions=False,
    settings=replay.REPLAY_SETTINGS,
    unused={
        "num_epochs": Unused("it reuses steps through its replay", "Set --replay_ratio instead."),
        "gae_lambda": Unused("its returns have no eligibility trace", "Set --n_step instead."),
    },
    defaults=replay.replay_defaults(replay.PUBLISHED_DQN),
    rnn_defaults=replay.sequence_defaults(),
    target_network=True,
)
DOUBLE_DQN = DQN.derive(
    name="double_dqn",
    help="DQN in which the online network picks the action that the target network evaluates",
    defining_settings={"double_q": True},
    defaults=replay.replay_defaults(replay.PUBLISHED_DOUBLE_DQN),
)
SPECS = [DQN, DOUBLE_DQN]
