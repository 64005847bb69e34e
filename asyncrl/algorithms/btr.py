"""Beyond The Rainbow (Clark et al. 2025): Munchausen's target on IQN's quantiles, with most of Rainbow's parts."""

from typing import TYPE_CHECKING

from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import table
from asyncrl.algorithms.munchausen import MUNCHAUSEN
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.context import Settings

if TYPE_CHECKING:
    from asyncrl.config.defaults import ResolvedSettings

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


class BtrSpec(AlgorithmSpec):
    def apply_rules(self, settings: "ResolvedSettings") -> None:
        if settings["preset"] == "reference" and not settings.fixed.keys() & {"epsilon_start", "epsilon_final"}:
            settings.force("btr takes random actions as well as noisy ones", epsilon_start=1.0, epsilon_final=0.01)


BTR = BtrSpec(**vars(MUNCHAUSEN)).derive(
    name="btr",
    help="Beyond The Rainbow: Munchausen, IQN, dueling, n-step, prioritised and noisy together",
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
    defaults=replay.replay_defaults(_PUBLISHED, reference=table(atari={"atari_episodic_life": False})),
)
SPECS = [BTR]
