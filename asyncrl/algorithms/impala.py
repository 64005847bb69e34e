"""IMPALA (Espeholt et al. 2018): an asynchronous actor-critic, with V-trace to correct for the policy lag."""

from asyncrl.algorithms.common import actor_critic as common
from asyncrl.algorithms.common.tables import merge, table
from asyncrl.algorithms.spec import AlgorithmSpec

_TUNED = table(
    vectors={"batch_size": 256},
    atari={"batch_size": 256},
    # With Adam, CartPole is solved and then lost again.
    discrete={"gae_lambda": 1.0, "optimizer": "rmsprop"},
    continuous={"learning_rate": 2e-3},
)
# As released in Acme. Its value loss is half the squared error, hence the halved weight.
_REFERENCE = table(
    common.UNNORMALIZED
    | {
        "rollout": 20,
        "batch_size": 640,
        "learning_rate": 2e-4,
        "action_init_gain": 1.0,
        "adam_beta1": 0.0,
        "adam_beta2": 0.99,
        "adam_eps": 1e-8,
        "value_loss_coeff": 0.25,
        "max_grad_norm": 40.0,
    },
    images={"encoder_conv_architecture": "resnet_impala", "nonlinearity": "relu"},
)

IMPALA = AlgorithmSpec(
    name="impala",
    help="Asynchronous actor-critic, corrected by V-trace",
    implementation="asyncrl.learners.actor_critic:ActorCriticAlgorithm",
    objective="actor_critic",
    data_source="circular_buffer",
    training_mode="asynchronous",
    settings=common.ACTOR_CRITIC_SETTINGS,
    defining_settings={"with_vtrace": True},
    defaults={None: merge(common.TUNED, _TUNED), "reference": _REFERENCE, "benchmark": common.BENCHMARK},
    rnn_defaults={None: common.ADAM_FOR_RNN, "reference": table({"use_prev_action_reward": True})},
    guided_defaults=common.GUIDED,
)
SPECS = [IMPALA]
