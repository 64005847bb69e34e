"""Soft actor-critic (Haarnoja et al. 2018), with a categorical critic by default."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import NATURE_CNN, table
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.spec import AlgorithmSpec, Unused
from asyncrl.config.fields import setting, settings_of

if TYPE_CHECKING:
    from asyncrl.config.settings import Config


@dataclass(frozen=True, kw_only=True)
class SacSettings:
    """Soft actor-critic (sac)"""

    actor_layers: tuple[int, ...] = setting(
        (256, 256), "Widths of the hidden layers of sac's actor. Its critics have q_head_layers.", low=1, high=2**16
    )
    critic_layer_norm: bool = setting(False, "Apply layer normalisation in sac's critics, even without layer_norm.")
    actor_batch_stride: int = setting(
        1, "Train sac's actor on one in this many of a batch's sequences, which saves time.", low=1, high=1024
    )
    tau: float = setting(
        0.005, "Fraction of the way that sac's target critics move to the critics in each update.", low=1e-6, high=1
    )
    initial_alpha: float = setting(1.0, "Initial weight of the entropy in sac's objective.", low=1e-12)
    target_entropy_per_action: float = setting(
        -1.0,
        "The entropy towards which sac adapts alpha, for each element of the action. Its bounds count as -1 and 1, so "
        "a uniform policy has 0.69.",
        high=0.69,
    )


NETWORK_SETTINGS = ("actor_layers", "critic_layer_norm")

_TUNED = table(
    {
        "distributional": "c51",
        "num_atoms": 64,
        "n_step": 3,
        "nonlinearity": "relu",
        "encoder_mlp_layers": (),
        "actor_layers": (128, 128),
        "q_head_layers": (256, 256),
        "critic_layer_norm": True,
        "actor_batch_stride": 2,
        "tau": 0.01,
        "target_entropy_per_action": -0.48,  # that of a Gaussian whose standard deviation is 0.15
        "learning_rate": 1e-3,
        "max_grad_norm": 0.0,
        "num_envs": 8,
        "rollout": 8,
        "batch_size": 256,
        "replay_start": 5000,
        "train_for_steps": 500_000,
    },
    images={"replay_capacity": 100_000, "batch_size": 128, "learning_rate": 4e-4},
)
_REFERENCE = table(
    {
        "nonlinearity": "relu",
        "encoder_mlp_layers": (),
        "q_head_layers": (256, 256),
        "normalize_input": False,
        "learning_rate": 3e-4,
        "adam_eps": 1e-8,
        "max_grad_norm": 0.0,
        "num_envs": 1,
        "rollout": 1,
        "batch_size": 256,
        "replay_ratio": 256.0,
        "replay_start": 10_000,
        "train_for_steps": 1_000_000,
    },
    images=NATURE_CNN | {"replay_capacity": 100_000},
)


def _unused_when(config: "Config") -> dict[str, Unused]:
    if config.distributional:
        return {}
    names = "num_atoms", "v_min", "v_max", "value_rescaling"
    return dict.fromkeys(names, Unused("its critics have no atoms", "Add --distributional c51."))


SAC = AlgorithmSpec(
    name="sac",
    help="Soft actor-critic: learns Box actions from a replay buffer, in few steps",
    implementation="asyncrl.learners.sac:Sac",
    objective="soft_actor_critic",
    data_source="replay",
    training_mode="asynchronous",
    discrete_actions=False,
    settings=frozenset(
        {
            *settings_of(SacSettings),
            *settings_of(replay.ReplaySettings),
            *("n_step", "initial_stddev", "q_head_layers"),
            *("distributional", "num_atoms", "v_min", "v_max", "value_rescaling"),
        }
    ),
    unused={
        **DQN.unused,
        "actor_priorities": Unused("its actors compute no values"),
        "target_update_every": Unused("its target critics move a little in every update", "Set --tau instead."),
        "exploration_loss_coeff": Unused("it adapts its entropy weight", "Set --target_entropy_per_action instead."),
    },
    unused_when=_unused_when,
    defaults={None: _TUNED, "reference": _REFERENCE},
    rnn_defaults={None: table(replay.TUNED_SEQUENCES), "reference": table(replay.TUNED_SEQUENCES)},
    target_network=True,
)
SPECS = [SAC]
