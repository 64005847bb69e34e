"""The spec of every algorithm that a user registers: rollouts in a circular buffer, and the user's own loss."""

from asyncrl.algorithms.common.tables import merge, table
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.spec import AlgorithmSpec, Unused

CUSTOM = AlgorithmSpec(
    name="custom",
    help="A subclass of asyncrl.Algorithm",
    implementation="asyncrl.learners.custom:CustomAlgorithm",
    objective="custom",
    data_source="circular_buffer",
    training_mode="asynchronous",
    # The user's class gets the Config, so it may read any of the actor-critics' settings.
    settings=IMPALA.settings | {"algo_kwargs", "appo_form", "ppo_clip_ratio"},
    unused={
        "actor_critic_share_weights": Unused("it has one encoder and one core"),
        "pbt_optimize_gamma": Unused("only a built-in actor-critic's gamma mutates"),
    },
    # Nothing is known about the user's loss, and Adam is the optimiser that depends least on the loss.
    defaults={preset: merge(tables, table({"optimizer": "adam"})) for preset, tables in IMPALA.defaults.items()},
    rnn_defaults=IMPALA.rnn_defaults,
)
