"""DRQN (Hausknecht and Stone 2015): Double DQN with an LSTM."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import table
from asyncrl.algorithms.dqn import DQN

# As released in ChainerRL.
_PUBLISHED = (
    replay.PUBLISHED_DOUBLE_DQN
    | replay.PUBLISHED_SEQUENCES
    | {
        "encoder_conv_mlp_layers": (),
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "adam_eps": 1e-4,
        "eval_epsilon": 0.001,
    }
)

DRQN = DQN.derive(
    name="drqn",
    help="Double DQN with an LSTM, on short sequences",
    defining_settings={"double_q": True, "use_rnn": True, "rnn_type": "lstm"},
    defaults=replay.replay_defaults(
        _PUBLISHED, tuned=table(replay.TUNED_SEQUENCES), data_efficient=replay.DATA_EFFICIENT_SEQUENCES
    ),
    rnn_defaults={},  # trains on sequences even with use_rnn off
)
SPECS = [DRQN]
