"""A3C (Mnih et al. 2016): A2C's loss, summed over time, in workers that update shared weights without a lock."""

from asyncrl.algorithms.a2c import A2C, REFERENCE, RMSPROP_ON_IMAGES
from asyncrl.algorithms.common import actor_critic as common
from asyncrl.algorithms.common.tables import merge, table

_TUNED = table(
    {"max_grad_norm": 10.0},  # a loss that is summed over time has larger gradients
    vectors={"gae_lambda": 1.0},
    doom=RMSPROP_ON_IMAGES | {"rmsprop_eps": 1e-4},
    pixels=RMSPROP_ON_IMAGES | {"rmsprop_eps": 1e-4},
    atari={"rollout": 8},
    discrete={"rollout": 64, "learning_rate": 2e-3},  # with shorter rollouts, CartPole stalls on some seeds
)
# As released in ChainerRL.
_REFERENCE = table(
    {
        "num_workers": 16,
        "rmsprop_eps": 0.1,
        "lr_schedule": "linear_decay",
        "value_loss_coeff": 0.25,
        "max_grad_norm": 40.0,
    }
)

A3C = A2C.derive(
    name="a3c",
    help="Rollout workers that apply their own gradients to shared weights, without a lock",
    implementation="asyncrl.learners.actor_critic:A3c",
    training_mode="hogwild",
    alternative="a2c",
    defaults={
        None: merge(common.TUNED, _TUNED),
        "reference": merge(REFERENCE, _REFERENCE),
        "benchmark": common.BENCHMARK,
    },
)
SPECS = [A3C]
