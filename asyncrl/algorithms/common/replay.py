"""The settings and defaults that the Q learners with a replay share.

The papers' periods for the target network are converted to updates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.algorithms.common import q_learning
from asyncrl.algorithms.common.tables import SOAP_ON_ATARI, merge, table
from asyncrl.algorithms.spec import DefaultsByFamily, DefaultsByPreset
from asyncrl.config.context import Settings
from asyncrl.config.fields import setting, settings_of


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """Targets of the replay algorithms"""

    n_step: int = setting(1, "Number of steps of reward in the n-step return, before it bootstraps.", low=1, high=1000)
    double_q: bool = setting(
        False, "Use double Q-learning: the online network picks the next action, and the target network evaluates it."
    )


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """The replay buffer"""

    replay_capacity: int = setting(1_000_000, "Capacity of the replay buffer, in steps.", low=1, high=2**40)
    replay_start: int = setting(50_000, "Steps to collect before the first update.", low=0)
    replay_ratio: float = setting(8.0, "Timesteps trained on per step collected.", low=1e-3, high=1e6)
    prioritized: bool = setting(
        False, "Use prioritised replay: sample by the size of the TD error, and correct with importance weights."
    )
    priority_alpha: float = setting(0.6, "Exponent of the priorities in prioritised replay.", low=0, high=4)
    priority_beta: float = setting(
        0.4, "Initial exponent of the importance weights in prioritised replay.", low=0, high=1
    )
    priority_beta_final: float | None = setting(
        1.0, "Exponent of the importance weights at the run's limit. none keeps it at priority_beta.", low=0, high=1
    )
    priority_max_share: float = setting(
        0.9,
        "Weight of the largest TD error in a sequence's priority (R2D2's eta). The mean error gets the rest.",
        low=0,
        high=1,
    )
    actor_priorities: bool = setting(
        False, "Compute initial priorities from the actors' Q-values, instead of using the highest priority so far."
    )
    sequence_length: int = setting(
        1, "Timesteps trained on in each replayed sequence. batch_size must be a multiple of it.", low=1, high=2**16
    )
    sequence_overlap: int = setting(
        0, "Timesteps that consecutive replayed sequences have in common.", low=0, high=2**16
    )
    burn_in: int = setting(
        0,
        "Timesteps before each replayed sequence that warm up the recurrent state and have no loss.",
        low=0,
        high=2**16,
    )
    stored_state: bool = setting(
        True, "Start each replayed sequence from the actor's stored recurrent state, instead of from zeros."
    )
    save_replay_every_sec: float = setting(
        600.0, "Seconds between saves of the replay buffer. 0 disables saving.", low=0
    )


REPLAY_SETTINGS = q_learning.Q_SETTINGS | {
    *settings_of(TargetSettings),
    *settings_of(ReplaySettings),
    "target_update_every",
}

_TUNED = merge(
    q_learning.TUNED,
    table(
        {"num_quantiles": 8, "replay_capacity": 200_000},
        images={
            "batch_size": 64,
            "replay_ratio": 4.0,
            "replay_start": 10_000,
            "target_update_every": 250,
            "replay_capacity": 100_000,  # colour frames and whole stacks take 4 times the memory of Atari's
        },
        vectors={
            "batch_size": 256,
            "replay_ratio": 8.0,
            "replay_start": 2000,
            # Values must propagate far in few updates. Without layer norm, they then overshoot several times over.
            "target_update_every": 10,
            "layer_norm": True,
        },
        atari=SOAP_ON_ATARI
        | {
            "replay_capacity": 200_000,
            "batch_size": 256,
            "replay_ratio": 2.0,  # the learner and the emulators are then about equally busy
            "learning_rate": 1e-3,
            "target_update_every": 25,  # a reward comes long after the action that earned it, and updates are few
            "epsilon_decay_steps": 50_000,
            "noisy_sigma": 0.1,
        },
    ),
)

# Mnih et al. 2015, van Hasselt et al. 2016 and Bellemare et al. 2017, as released in DQN Zoo.
PUBLISHED_DQN: Settings = {
    "num_envs": 1,
    "rollout": 4,
    "batch_size": 32,
    "target_update_every": 2500,
    "optimizer": "centered_rmsprop",
    "learning_rate": 2.5e-4,
    "rmsprop_decay": 0.95,
    "rmsprop_eps": 0.01 / 32**2,
    "max_grad_norm": 0.0,
    "epsilon_final": 0.1,
    "eval_epsilon": 0.05,
}
PUBLISHED_DOUBLE_DQN: Settings = PUBLISHED_DQN | {
    "target_update_every": 7500,
    "epsilon_final": 0.01,
    "eval_epsilon": 0.01,
}
PUBLISHED_C51: Settings = PUBLISHED_DQN | {
    "optimizer": "adam",
    "adam_eps": 0.01 / 32,
    "max_grad_norm": 10.0,
    "epsilon_final": 0.01,
    "eval_epsilon": 0.001,
}
HIDDEN_LAYER_IN_HEAD: Settings = {"encoder_conv_mlp_layers": (), "q_head_layers": (512,)}
# van Hasselt et al. 2019.
_DATA_EFFICIENT: Settings = PUBLISHED_C51 | {
    "encoder_conv_architecture": "convnet_data_efficient",
    "encoder_conv_mlp_layers": (),
    "q_head_layers": (256,),
    "rnn_size": 256,
    "noisy_sigma": 0.1,
    "epsilon_ladder": False,  # this preset has one env
    "replay_capacity": 100_000,
    "replay_start": 1600,
    "replay_ratio": 32.0,
    "target_update_every": 2000,
    "learning_rate": 1e-4,
    "adam_eps": 1.5e-4,
    "epsilon_decay_steps": 50_000,
    "train_for_steps": 100_000,
}
_BENCHMARK: Settings = q_learning.BENCHMARK | {"replay_capacity": 100_000, "replay_start": 1000}

TUNED_SEQUENCES: Settings = {"sequence_length": 8, "rollout": 8, "batch_size": 256}
PUBLISHED_SEQUENCES: Settings = {"sequence_length": 10, "rollout": 10, "batch_size": 320, "replay_ratio": 80.0}
DATA_EFFICIENT_SEQUENCES: Settings = {"sequence_length": 4}

_NO_CHANGE = table()


def replay_defaults(
    published: Settings,
    *,
    tuned: DefaultsByFamily = _NO_CHANGE,
    reference: DefaultsByFamily = _NO_CHANGE,
    benchmark: DefaultsByFamily = _NO_CHANGE,
    data_efficient: Mapping[str, Any] = {},
) -> DefaultsByPreset:
    """An algorithm's tables. Each keyword has its changes to what the replay algorithms share under that preset.

    Both `reference` and `benchmark` build on `published`. The benchmark's workload must never change, so a correction
    to the published settings goes in `reference`.
    """
    published = q_learning.NATURE | published
    return {
        None: merge(_TUNED, tuned),
        "reference": merge(table(published), reference),
        "benchmark": merge(table(published | _BENCHMARK), benchmark),
        "data_efficient": table(q_learning.NATURE | _DATA_EFFICIENT | dict(data_efficient)),
    }


def sequence_defaults(published: Settings = PUBLISHED_SEQUENCES) -> DefaultsByPreset:
    """The sequences that a feed-forward algorithm trains on when the user gives it a recurrent core."""
    return {
        None: table(TUNED_SEQUENCES),
        "reference": table(published),
        "benchmark": table(published),
        "data_efficient": table(DATA_EFFICIENT_SEQUENCES),
    }
