"""A2C, the synchronous form of A3C (Mnih et al. 2016): one update for each short rollout of all the envs."""

from asyncrl.algorithms.common import actor_critic as common
from asyncrl.algorithms.common.tables import merge, table
from asyncrl.algorithms.spec import AlgorithmSpec, Unused
from asyncrl.config.context import Settings

RMSPROP_ON_IMAGES: Settings = {"rollout": 8, "gae_lambda": 1.0, "optimizer": "rmsprop", "learning_rate": 7e-4}
_TUNED = table(
    # With Adam, CartPole stalls on some seeds.
    vectors={"rollout": 16, "gae_lambda": 1.0, "optimizer": "rmsprop", "learning_rate": 2e-3},
    doom=RMSPROP_ON_IMAGES,
    pixels=RMSPROP_ON_IMAGES,
    atari={"rollout": 8},
    discrete={"exploration_loss_coeff": 0.003},
)
# As released in ChainerRL.
REFERENCE = table(
    common.UNNORMALIZED
    | {"num_envs": 16, "rollout": 5, "optimizer": "rmsprop", "learning_rate": 7e-4, "max_grad_norm": 0.5},
    images={
        "encoder_conv_architecture": "convnet_a3c",
        "encoder_conv_mlp_layers": (256,),
        "nonlinearity": "relu",
        "action_init_gain": 1.0,
        "max_grad_norm": 40.0,
        "train_for_steps": 80_000_000,
    },
)

A2C = AlgorithmSpec(
    name="a2c",
    help="Synchronous, with one update for each short rollout",
    implementation="asyncrl.learners.actor_critic:ActorCriticAlgorithm",
    objective="actor_critic",
    data_source="circular_buffer",
    training_mode="synchronous",
    alternative="impala",
    settings=common.ACTOR_CRITIC_SETTINGS,
    unused=dict.fromkeys(
        ("num_epochs", "circular_buffer_size"), Unused("it trains on each step once", "Use --algo ppo.")
    ),
    defaults={None: merge(common.TUNED, _TUNED), "reference": REFERENCE, "benchmark": common.BENCHMARK},
    rnn_defaults={None: common.ADAM_FOR_RNN},
)
SPECS = [A2C]
