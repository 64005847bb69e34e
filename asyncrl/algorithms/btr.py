"""Beyond The Rainbow (Clark et al. 2025): Munchausen's target on IQN's quantiles, with most of Rainbow's parts."""

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import table
from asyncrl.algorithms.munchausen import MUNCHAUSEN
from asyncrl.config.context import Settings

_PUBLISHED: Settings = replay.HIDDEN_LAYER_IN_HEAD | {
    "encoder_conv_architecture": "resnet_btr",
    "num_quantiles": 8,
    "num_envs": 64,
    "rollout": 4,
    "batch_size": 256,
    "gamma": 0.997,
    "replay_capacity": 2**20,
    "replay_start": 200_000,
    "replay_ratio": 4.0,
    "target_update_every": 500,
    "learning_rate": 1e-4,
    "adam_eps": 0.005 / 256,
    "epsilon_decay_steps": 2_000_000,
}
_TUNED = table(
    # Epsilon explores already. Noise doubles the head's cost, and blurs the log-policy when it is larger than tau.
    {"noisy": False},
    atari={
        "num_envs": 32,
        "encoder_conv_architecture": "convnet_pooled",
        "replay_ratio": 4.0,
        "replay_capacity": 400_000,
        "gamma": 0.995,
        "n_step": 6,  # updates are few, so each must carry a reward far
        "learning_rate": 1.5e-3,
        "weight_decay": 0.1,  # at this rate the weights would grow, and a fifth of the units would die
        "soap_refresh_every": 50,
        "epsilon_start": 0.5,
        "epsilon_decay_steps": 500_000,
        # Without shifts, SOAP memorises the replay's returns, and learns little that holds for new frames.
        "augment": "random_shift",
        "augment_pixels": 2,
        "nonlinearity": "elu",  # up to half of the ReLUs die
    },
)

BTR = MUNCHAUSEN.derive(
    name="btr",
    help="Beyond The Rainbow: Munchausen, IQN, dueling, n-step and prioritised together",
    defining_settings={
        "distributional": "iqn",
        "dueling": True,
        "n_step": 3,
        "noisy": True,
        "prioritized": True,
        "priority_alpha": 0.2,
        # The paper gives no beta. Its code uses alpha in that place.
        "priority_beta": 0.2,
        "priority_beta_final": None,
    },
    # The authors' code takes the log-policy from the online network, which saves a pass of the target network.
    q_target=MUNCHAUSEN.q_target._replace(values_from="online"),
    defaults=replay.replay_defaults(_PUBLISHED, tuned=_TUNED, reference=table(atari={"atari_episodic_life": False})),
)
SPECS = [BTR]
