"""The settings that only the Q learners have."""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import BOOLEANS, setting

Q_ALGORITHMS = {
    "r2d2": "Recurrent Q-learning from prioritised sequences, with stored state and burn-in",
    "apex": "Ape-X: double, dueling and n-step, with an epsilon for each env and priorities from the actors",
    "rainbow": "Double, dueling, n-step, prioritised, noisy and C51 together",
    "drqn": "Double DQN with an LSTM, on short sequences",
    "dqn": "Q-learning from a replay, against a target network",
    "double_dqn": "DQN in which the online network picks the action that the target values",
    "c51": "DQN on a distribution of returns over fixed atoms",
    "double_c51": "C51 with the double target",
    "iqn": "DQN on the quantiles of the return",
    "al": "Advantage learning: DQN with wider gaps between actions",
    "pal": "Persistent advantage learning",
    "double_pal": "PAL with the double target",
    "dpp": "Dynamic policy programming, in three forms",
    "sarsa": "DQN that bootstraps from an epsilon-greedy action",
    "residual_dqn": "DQN with no target network, whose gradient also flows through the target",
    "pqn": "Synchronous Q(lambda) with layer norm, and no replay or target network",
}
REPLAY_ALGORITHMS = tuple(name for name in Q_ALGORITHMS if name != "pqn")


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

    q_head_layers: tuple[int, ...] = setting((), "Hidden layers of the head, in each stream.", low=1, high=2**16)
    dueling: bool = setting(False, "One stream for the state's value and one for the advantages.")
    noisy: bool = setting(False, "Explore by learnt noise on the head's weights. Epsilon is then 0, unless given.")
    noisy_sigma: float = setting(0.5, "The noise's starting size.", low=0)
    distributional: str | None = setting(
        None, "Learn the return's distribution: none, c51 or iqn. True means c51.", parse=_parse_distribution
    )
    num_atoms: int = setting(51, "For c51: the atoms.", low=2, high=1024)
    v_min: float = setting(-10.0, "For c51: the lowest return.", low=-1e30, high=1e30)
    v_max: float = setting(10.0, "For c51: the highest return.", low=-1e30, high=1e30)
    num_quantiles: int = setting(64, "For iqn: the quantiles in each draw.", low=1, high=1024)
    value_rescaling: bool = setting(
        False, "Predict about the square root of a value, so that any size of reward suits."
    )


@dataclass(frozen=True, kw_only=True)
class QLearningSettings:
    """Q-learning"""

    epsilon_start: float = setting(1.0, "The chance of a random action at the start.", low=0, high=1)
    epsilon_final: float = setting(0.01, "The chance that it falls to.", low=0, high=1)
    epsilon_decay_steps: int = setting(1_000_000, "The steps over which it falls.", low=1)
    epsilon_ladder: bool = setting(False, "In place of that, env i of N keeps base^(1 + span i / (N - 1)).")
    epsilon_ladder_base: float = setting(0.4, "The ladder's base.", low=0, high=1)
    epsilon_ladder_span: float = setting(7.0, "The ladder's span.", low=0)
    eval_epsilon: float = setting(0.001, "The chance of a random action outside training.", low=0, high=1)
    huber_delta: float = setting(1.0, "The error beyond which the loss is linear. 0 keeps it squared.", low=0)


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """Targets of the replay algorithms"""

    n_step: int = setting(1, "Steps of real reward before the bootstrap.", low=1, high=1000)
    double_q: bool = setting(False, "The online network picks the action that the target network values.")
    gap_weight: float = setting(0.9, "For al and pal: the weight of the action gap (alpha).", low=0, high=0.999999)
    dpp_form: str = setting("softmax", "For dpp: its soft maximum.", choices=("softmax", "logsumexp", "greedy"))
    dpp_eta: float = setting(1.0, "For dpp: the inverse temperature.", low=1e-6, high=1e6)
    residual_grad_scale: float = setting(1.0, "For residual_dqn: scales the gradient through the target.", low=0)


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """The replay"""

    replay_capacity: int = setting(1_000_000, "Steps that the replay holds.", low=1, high=2**40)
    replay_start: int = setting(50_000, "Steps to collect before the first update.", low=0)
    replay_ratio: float = setting(8.0, "Trained steps for each collected step.", low=1e-3, high=1e6)
    prioritized: bool = setting(False, "Sample by the size of the error, with importance weights.")
    priority_alpha: float = setting(0.6, "The exponent of the priorities.", low=0, high=4)
    priority_beta: float = setting(0.4, "The exponent of the importance weights, at the start.", low=0, high=1)
    priority_beta_final: float | None = setting(
        1.0, "That exponent at the run's limit. none keeps it as it is.", low=0, high=1
    )
    priority_max_share: float = setting(0.9, "Weight of a sequence's largest error against its mean.", low=0, high=1)
    actor_priorities: bool = setting(False, "First priorities come from the actors' values, not the highest so far.")
    sequence_length: int = setting(1, "Rows of a sequence that train. batch_size is a multiple.", low=1, high=2**16)
    sequence_overlap: int = setting(0, "How many of those the next sequence trains too.", low=0, high=2**16)
    burn_in: int = setting(0, "Rows before them that only warm the recurrent state up.", low=0, high=2**16)
    stored_state: bool = setting(True, "A sequence starts from the actor's recurrent state, not from zeros.")
    save_replay_every_sec: float = setting(600.0, "Time between saves of the replay. 0 is off.", low=0)
