"""APPO, in two forms.

`impact` (Luo et al. 2020) takes the probability ratio against a target network. `clipped` (Petrenko et al. 2020)
takes it against the behaviour policy.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from asyncrl.algorithms.common import actor_critic as common
from asyncrl.algorithms.common.tables import NATURE_CNN, SOAP, merge, table
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.context import Settings
from asyncrl.config.fields import settings_of
from asyncrl.config.sample_factory import SampleFactorySettings

if TYPE_CHECKING:
    from asyncrl.config.defaults import ResolvedSettings
    from asyncrl.config.settings import Config

# An emulator step costs more than training on it, so many small updates are worth their time.
_SMALL_BATCHES_TWO_EPOCHS: Settings = {"batch_size": 256, "num_epochs": 2, "circular_buffer_size": 4}
# With Adam, CartPole is solved and then lost again on some seeds.
_ON_VECTORS: Settings = SOAP | {
    "nonlinearity": "elu",
    "batch_size": 1024,
    "num_epochs": 4,
    "circular_buffer_size": 4,
    "gae_lambda": 0.97,
    # The critic needs a high rate. The penalty holds the policy's steps to one size, however many actions it has.
    "learning_rate": 3e-3,
    "use_kl_loss": True,
    "kl_target": 0.02,
}
_TUNED = table(
    doom=common.PPO_AND_APPO_ON_DOOM | _SMALL_BATCHES_TWO_EPOCHS,
    atari=_SMALL_BATCHES_TWO_EPOCHS,
    vectors=_ON_VECTORS,
    # Raw advantages are all of one sign while the critic lags behind a rare reward, which collapses the policy.
    # Standardised ones stay large once a task is solved, and drive the entropy to 0, from where no slip is undone.
    discrete={"center_advantages": True},
    continuous={"initial_stddev": 0.4, "exploration_loss_coeff": 0.002, "train_for_steps": 2_000_000},
)
_GUIDED_RATES = {300_000: {"learning_rate": 1.5e-3}, 1_500_000: {"learning_rate": 1e-3}}
_GUIDED: Settings = common.GUIDED | {
    "learning_rate": 2e-3,  # the trust region allows more than IMPALA's
    "schedule": tuple((step, x | _GUIDED_RATES.get(step, {})) for step, x in common.GUIDED_STAGES.items()),
}
_WITH_RNN = table(vectors={"learning_rate": 1e-3, "adam_beta2": 0.999, "adam_eps": 1e-6})

# Luo et al. 2020, as released in RLlib. Its value loss is half the squared error, hence the halved weights.
_IMPACT: Settings = {
    "rollout": 50,
    "batch_size": 500,
    "learning_rate": 5e-4,
    "adam_eps": 1e-8,
    "gae_lambda": 1.0,
    "ppo_clip_ratio": 0.4,
    "value_loss_coeff": 0.25,
    "exploration_loss_coeff": 0.01,
    "max_grad_norm": 40.0,
    "encoder_mlp_layers": (256, 256),
    "normalize_advantages": False,
    "normalize_input": False,
    "normalize_returns": False,
    "train_for_steps": 5_000_000,
}
_IMPACT_PONG: Settings = _IMPACT | {
    "encoder_conv_architecture": "convnet_42",
    "nonlinearity": "relu",
    "num_envs": 256,
    "batch_size": 750,
    "circular_buffer_size": 4,
    "num_epochs": 2,
    "ppo_clip_ratio": 0.3,
    "value_loss_coeff": 0.5,
    "max_grad_norm": 10.0,
}
_IMPACT_HALF_CHEETAH: Settings = _IMPACT | {
    "num_envs": 512,
    "rollout": 512,
    "batch_size": 4096,
    "circular_buffer_size": 16,
    "num_epochs": 32,
    "ppo_clip_ratio": 0.2,
    "max_grad_norm": 0.5,
    "use_kl_loss": True,
    "kl_target": 0.04,
    "normalize_input": True,
    "lr_schedule": ((0, 5e-4), (150_000_000, 1e-6)),
    "train_for_steps": 150_000_000,
    # 512 rollouts arrive at once and feed 2,048 updates, so the usual bound would drop most of them.
    "max_policy_lag": 10_000,
}
_REFERENCE = table(
    doom=common.SAMPLE_FACTORY_DOOM
    | {"batch_size": 2048, "num_envs": 400, "max_grad_norm": 0.0, "train_for_steps": 1_000_000_000},
    atari=_IMPACT_PONG | {"atari_frame_size": 42},
    pixels=_IMPACT_PONG | NATURE_CNN,
    continuous=_IMPACT_HALF_CHEETAH,
    discrete=_IMPACT,
)


class AppoSpec(AlgorithmSpec):
    def has_target_network(self, config: "Config") -> bool:
        return config.appo_form == "impact"

    def label(self, config: "Config") -> str:
        return f"{self.name} ({config.appo_form})"

    def apply_rules(self, settings: "ResolvedSettings") -> None:
        reference = settings["preset"] == "reference"
        if reference and "kl_loss_coeff" in settings.given:
            settings.set_unless_fixed("Sample Factory's KL weight is fixed", kl_target=0.0)
        if reference and settings.given.get("with_vtrace"):
            settings.set_unless_fixed("Sample Factory's V-trace has no lambda", gae_lambda=1.0)
        if settings["appo_form"] == "impact":
            settings.set_if_auto("appo_form is impact", with_vtrace=True, kl_target=0.01)
            if reference:
                updates_per_cycle = settings["circular_buffer_size"] * settings["num_epochs"]
                settings.set_if_auto("circular_buffer_size times num_epochs", target_update_every=updates_per_cycle)

    def notes(self, config: "Config", given: Mapping[str, Any]) -> Iterator[str]:
        """Where the given flags mean something else in Sample Factory."""
        c = config
        if given.get("kl_loss_coeff") and c.use_kl_loss and c.kl_target and "kl_target" not in given:
            yield (
                f"The KL weight starts at {c.kl_loss_coeff:g} and adapts towards a KL of {c.kl_target:g}. "
                "--kl_target 0 fixes it, as Sample Factory does."
            )
        if given.get("with_vtrace") and c.gae_lambda != 1:
            yield (
                f"V-trace's lambda is {c.gae_lambda:g}. --gae_lambda 1 gives Sample Factory's V-trace, which has none."
            )
        from_sample_factory = any(given.get(name) is not None for name in settings_of(SampleFactorySettings))
        if c.appo_form == "impact" and "appo_form" not in given and (from_sample_factory or "ppo_clip_ratio" in given):
            yield (
                "APPO clips its ratio to 1 - e and 1 + e, against a target network. --appo_form clipped is Sample "
                "Factory's form: 1 / (1 + e) and 1 + e, against the behaviour policy."
            )


APPO = AppoSpec(
    name="appo",
    help="Asynchronous PPO: IMPACT, with its target network, or Sample Factory's clipped form",
    implementation="asyncrl.learners.appo:Appo",
    objective="actor_critic",
    data_source="circular_buffer",
    training_mode="asynchronous",
    settings=common.ACTOR_CRITIC_SETTINGS | {"appo_form", "ppo_clip_ratio"},
    defaults={None: merge(common.TUNED, _TUNED), "reference": _REFERENCE, "benchmark": common.BENCHMARK},
    rnn_defaults={None: merge(common.ADAM_FOR_RNN, _WITH_RNN)},
    guided_defaults=_GUIDED,
)
SPECS = [APPO]
