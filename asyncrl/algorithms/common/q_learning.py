"""The settings and defaults that all the Q learners share."""

from dataclasses import dataclass
from typing import Any

from asyncrl.algorithms.common.tables import NATURE_CNN, table
from asyncrl.algorithms.spec import Unused
from asyncrl.config.context import Settings
from asyncrl.config.fields import BOOLEANS, setting, settings_of


def _parse_distribution(value: Any) -> str | None:
    word = str(value).strip().lower()
    if word in BOOLEANS:
        return "c51" if BOOLEANS[word] else None
    if word not in ("c51", "iqn"):
        raise ValueError("choose from none, c51, iqn.")
    return word


@dataclass(frozen=True, kw_only=True)
class QNetworkSettings:
    """The Q network"""

    q_head_layers: tuple[int, ...] = setting(
        (),
        "Widths of the hidden layers of the Q head, of each of its dueling streams, or of sac's critics.",
        low=1,
        high=2**16,
    )
    dueling: bool = setting(
        False, "Use a dueling head, with one stream for the state value and one for the advantages."
    )
    noisy: bool = setting(
        False,
        "Explore with learnt noise on the head's weights (NoisyNet). Epsilon then defaults to 0, except "
        "for munchausen and btr.",
    )
    noisy_sigma: float = setting(0.5, "Initial noise scale of the noisy layers (sigma_0).", low=0)
    distributional: str | None = setting(
        None, "Learn the distribution of the return: none, c51 or iqn. true means c51.", parse=_parse_distribution
    )
    num_atoms: int = setting(51, "Number of atoms in C51's return distribution.", low=2, high=1024)
    v_min: float = setting(-10.0, "Lowest return in C51's support.", low=-1e30, high=1e30)
    v_max: float = setting(10.0, "Highest return in C51's support.", low=-1e30, high=1e30)
    num_quantiles: int = setting(64, "Number of quantiles that IQN samples in each draw.", low=1, high=1024)
    value_rescaling: bool = setting(
        False, "Use R2D2's invertible value rescaling (roughly a square root), which copes with any reward scale."
    )


@dataclass(frozen=True, kw_only=True)
class QLearningSettings:
    """Q-learning"""

    epsilon_start: float = setting(
        1.0, "Initial probability of a random action in epsilon-greedy exploration.", low=0, high=1
    )
    epsilon_final: float = setting(
        0.01, "Final probability of a random action in epsilon-greedy exploration.", low=0, high=1
    )
    epsilon_decay_steps: int = setting(
        1_000_000, "Steps over which epsilon falls from epsilon_start to epsilon_final.", low=1
    )
    epsilon_ladder: bool = setting(
        False,
        "Give each env a fixed epsilon instead of a decaying one, as in Ape-X: env i of N uses base^(1 + span * i / "
        "(N - 1)).",
    )
    epsilon_ladder_base: float = setting(
        0.4, "The base in epsilon_ladder's formula, which is the first env's epsilon.", low=0, high=1
    )
    epsilon_ladder_span: float = setting(
        7.0, "The span in epsilon_ladder's formula (Ape-X's alpha): the last env's epsilon is base^(1 + span).", low=0
    )
    eval_epsilon: float = setting(
        0.001, "Probability of a random action outside training, such as during evaluation.", low=0, high=1
    )
    huber_delta: float = setting(
        1.0, "TD error beyond which the Huber loss is linear. 0 uses the squared error.", low=0
    )


Q_SETTINGS = frozenset({*settings_of(QNetworkSettings), *settings_of(QLearningSettings)})
NOT_DISTRIBUTIONAL = {"distributional": Unused("its target is defined on expected values, not on distributions")}
NO_TARGET_NETWORK = {"target_update_every": Unused("it has no target network")}

_COMMON: Settings = {"nonlinearity": "relu", "max_grad_norm": 10.0}
TUNED = table(
    _COMMON | {"num_envs": 16},
    images={
        "rollout": 8,
        "learning_rate": 4e-4,
        "adam_eps": 1e-5,
        "epsilon_decay_steps": 100_000,
        "train_for_steps": 5_000_000,
    },
    vectors={
        "rollout": 16,
        "learning_rate": 2e-3,
        "epsilon_decay_steps": 40_000,
        "huber_delta": 0.0,  # the rare, large errors at an episode's end carry most of the signal
        "train_for_steps": 200_000,
    },
)
NATURE: Settings = (
    _COMMON
    | NATURE_CNN
    | {
        "normalize_input": False,
        "encoder_mlp_layers": (256, 256),
        "action_init_gain": 1.0,
        "rnn_type": "lstm",
        "rnn_size": 512,
        "train_for_steps": 50_000_000,
    }
)
"""The base of every preset."""
BENCHMARK: Settings = {"num_envs": 8, "optimizer": "adam", "learning_rate": 1e-4, "train_for_steps": 1_000_000}
