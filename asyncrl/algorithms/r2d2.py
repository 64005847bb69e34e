"""R2D2 (Kapturowski et al. 2019): Ape-X with an LSTM, on sequences with stored state and burn-in."""

from asyncrl.algorithms.apex import APEX
from asyncrl.algorithms.common import replay
from asyncrl.algorithms.common.tables import DOOM_GUIDANCE, SOAP, table
from asyncrl.config.context import Settings

_TUNED = table(
    replay.TUNED_SEQUENCES | {"sequence_length": 16, "sequence_overlap": 8, "burn_in": 4},
    vectors={"batch_size": 512},
    doom={"replay_ratio": 2.0, "target_update_every": 100},
    pixels={"replay_ratio": 2.0, "target_update_every": 100},
)
_GUIDED: Settings = (
    DOOM_GUIDANCE
    | SOAP
    | {
        "learning_rate": 1e-3,
        "lr_schedule": "linear_decay",
        "soap_max_side": 512,
        "target_update_every": 25,
        "gamma": 0.97,
        "n_step": 3,
    }
)
# As released in SEED RL and Acme. They sum the loss over 80 steps, and here it is a mean.
_PUBLISHED: Settings = {
    "q_head_layers": (512,),
    "num_envs": 256,
    "rollout": 40,
    "sequence_length": 80,
    "sequence_overlap": 40,
    "burn_in": 40,
    "batch_size": 64 * 80,
    "gamma": 0.997,
    "replay_capacity": 4_000_000,
    "replay_start": 200_000,
    "replay_ratio": 1.5,
    "target_update_every": 2500,
    "learning_rate": 1e-4,
    "adam_eps": 1e-3 / 80,
    "max_grad_norm": 1.0,
    "train_for_steps": 1_000_000_000,
}
_UNCLIPPED: Settings = {"atari_clip_rewards": False}

R2D2 = APEX.derive(
    name="r2d2",
    help="Recurrent Q-learning from prioritised sequences, with stored state and burn-in",
    defining_settings=APEX.defining_settings
    | {
        "use_rnn": True,
        "rnn_type": "lstm",
        "use_prev_action_reward": True,
        "value_rescaling": True,
        "n_step": 5,
        "priority_alpha": 0.9,
        "priority_beta": 0.6,
    },
    defaults=replay.replay_defaults(
        _PUBLISHED,
        tuned=_TUNED,
        reference=table(atari=_UNCLIPPED | {"atari_episodic_life": False, "atari_full_action_space": True}),
        benchmark=table(atari=_UNCLIPPED),
        data_efficient=replay.DATA_EFFICIENT_SEQUENCES,
    ),
    guided_defaults=_GUIDED,
    rnn_defaults={},  # trains on sequences even with use_rnn off
)
SPECS = [R2D2]
