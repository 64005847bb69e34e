"""Ape-X (Horgan et al. 2018): distributed prioritised replay."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.dqn import DQN

_PUBLISHED = replay.HIDDEN_LAYER_IN_HEAD | {
    "num_envs": 360,
    "batch_size": 512,
    "replay_capacity": 2_000_000,
    "replay_ratio": 0.78,  # the paper's learner trained on 9,700 steps a second while its actors collected 12,500
    "target_update_every": 2500,
    "optimizer": "centered_rmsprop",
    "learning_rate": 6.25e-5,
    "rmsprop_decay": 0.95,
    "rmsprop_eps": 1.5e-7,
    "max_grad_norm": 40.0,
    "train_for_steps": 1_000_000_000,
}

APEX = DQN.derive(
    name="apex",
    help="Ape-X: double, dueling and n-step, with an epsilon for each env and priorities from the actors",
    defining_settings={
        "double_q": True,
        "dueling": True,
        "n_step": 3,
        "prioritized": True,
        "actor_priorities": True,
        "priority_beta_final": None,
        "epsilon_ladder": True,
        "huber_delta": 0.0,
    },
    defaults=replay.replay_defaults(_PUBLISHED),
    rnn_defaults=replay.sequence_defaults({"sequence_length": 10, "rollout": 10}),
)
SPECS = [APEX]
