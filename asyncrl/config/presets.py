"""Settings by algorithm and kind of env: the tuned defaults, and the named presets."""

from asyncrl.config.context import IMAGE_FAMILIES, EnvFamily, Settings
from asyncrl.config.published import NATURE_CNN, PUBLISHED, SAMPLE_FACTORY, SAMPLE_FACTORY_DOOM
from asyncrl.config.q_presets import q_preset
from asyncrl.config.q_settings import Q_ALGORITHMS, REPLAY_ALGORITHMS
from asyncrl.config.settings import family
from asyncrl.config.tuned import ATARI_LEARNING, PIXELS, SOAP
from asyncrl.core.errors import SettingsError

_PIXELS: Settings = PIXELS | {"nonlinearity": "relu", "exploration_loss_coeff": 0.005, "train_for_steps": 10_000_000}
_VECTORS: Settings = {
    "actor_critic_share_weights": False,
    "policy_init_gain": 2**0.5,
    "learning_rate": 1e-3,
    "lr_schedule": "linear_decay",
    "max_grad_norm": 1.0,
    "ppo_clip_ratio": 0.2,
}
_TUNED: dict[EnvFamily, Settings] = {
    "doom": _PIXELS
    | {"use_rnn": True, "gamma": 0.98, "gae_lambda": 0.9, "value_loss_coeff": 1.0, "train_for_steps": 25_000_000},
    "atari": _PIXELS | {"exploration_loss_coeff": 0.01},
    "pixels": _PIXELS,
    # Once a task is solved its advantages are noise. Standardised, that noise would walk the policy away again.
    "discrete": _VECTORS | {"normalize_advantages": False, "exploration_loss_coeff": 0.001, "train_for_steps": 500_000},
    "continuous": _VECTORS
    | {
        "encoder_mlp_layers": (128, 128),
        "initial_stddev": 0.6,
        "exploration_loss_coeff": 0.0,
        "train_for_steps": 1_000_000,
    },
}

_A2C_IMAGES: Settings = {"rollout": 8, "gae_lambda": 1.0, "optimizer": "rmsprop", "learning_rate": 7e-4}
# With Adam, CartPole stalls on some seeds.
_A2C_VECTORS: Settings = _A2C_IMAGES | {"rollout": 16, "learning_rate": 2e-3}
# A3C's loss is summed over time, so its gradients are larger.
_SUMMED: Settings = {"max_grad_norm": 10.0}
_A3C_VECTORS: Settings = _SUMMED | {"gae_lambda": 1.0}
_FOR_IMAGES: dict[str, Settings] = {
    "appo": {},
    "impala": {},
    "ppo": {"batch_size": 256, "num_epochs": 2, "ppo_clip_ratio": 0.2},
    "a2c": _A2C_IMAGES,
    "a3c": _A2C_IMAGES | _SUMMED | {"rmsprop_eps": 1e-4},
}
# An emulator's step costs more than training on it, so many small updates repay their time.
_TWO_PASSES: Settings = {"batch_size": 256, "num_epochs": 2, "circular_buffer_size": 4}
_DOOM: Settings = {
    # Most of a frame's variance is flashes and the shade of walls. Monsters and items are faint beside it.
    "pixel_scale": 32.0,
    "color_gain": 4.0,
    "patch_mean_gain": 0.1,
    "learning_rate": 5e-4,
    "lr_schedule": "linear_decay",
    "exploration_loss_coeff": 0.01,
}
_FOR_DOOM: dict[str, Settings] = _FOR_IMAGES | {"appo": _DOOM | _TWO_PASSES, "ppo": _DOOM | _FOR_IMAGES["ppo"]}
_ATARI: Settings = ATARI_LEARNING | {
    "rollout": 16,
    "gae_lambda": 0.8,
    "learning_rate": 5e-4,
    "max_grad_norm": 1.0,
    # Most small batches hold no surprise. Standardised, their noise fixes the policy before it is any good.
    "normalize_advantages": False,
    "exploration_loss_coeff": 0.002,
}
_FOR_ATARI: dict[str, Settings] = {
    "appo": _ATARI | _TWO_PASSES,
    "impala": _ATARI | {"batch_size": 256},
    "ppo": _ATARI | _FOR_IMAGES["ppo"],
    "a2c": _ATARI | {"rollout": 8},
    "a3c": _ATARI | _SUMMED | {"rollout": 8},
}
_FOR_VECTORS: dict[str, Settings] = {
    "appo": {"circular_buffer_size": 2, "num_epochs": 4},
    # With Adam, it solves CartPole and then loses it again.
    "impala": {"batch_size": 256, "gae_lambda": 1.0, "optimizer": "rmsprop"},
    "ppo": {"batch_size": 256, "num_epochs": 4},
    "a2c": _A2C_VECTORS | {"exploration_loss_coeff": 0.003},
    # With shorter rollouts, CartPole stalls on some seeds.
    "a3c": _A3C_VECTORS | {"rollout": 64, "learning_rate": 2e-3},
}
_FOR_DISCRETE: dict[str, Settings] = _FOR_VECTORS | {
    # With Adam, it solves CartPole and then loses it on some seeds. SOAP at 3e-3 loses it for a while.
    "appo": _FOR_VECTORS["appo"] | SOAP | {"learning_rate": 2e-3}
}
_MANY_BODIES: Settings = SOAP | {
    # With fewer envs, more noise or a lower lambda, a body that falls over early learns to get along on its back.
    "num_envs": 64,
    "initial_stddev": 0.3,
    "exploration_loss_coeff": 0.002,
    "nonlinearity": "elu",
    "batch_size": 1024,  # sizing doubles it, for the 64 envs
    "num_epochs": 4,
    "train_for_steps": 2_000_000,
}
_FOR_CONTINUOUS: dict[str, Settings] = _FOR_VECTORS | {
    "appo": _MANY_BODIES | {"rollout": 32, "circular_buffer_size": 4},
    "impala": {"batch_size": 256, "learning_rate": 2e-3},
    "a2c": _A2C_VECTORS,
    "a3c": _A3C_VECTORS,
    "ppo": _MANY_BODIES | {"rollout": 64},
}
_BY_ALGO: dict[EnvFamily, dict[str, Settings]] = {
    "doom": _FOR_DOOM,
    "atari": _FOR_ATARI,
    "pixels": _FOR_IMAGES,
    "discrete": _FOR_DISCRETE,
    "continuous": _FOR_CONTINUOUS,
}
_BENCHMARK_NETWORKS: dict[EnvFamily, Settings] = {
    "doom": SAMPLE_FACTORY_DOOM,
    "atari": NATURE_CNN,
    "pixels": NATURE_CNN,
}


def preset_settings(preset: str | None, algo: str, kind: EnvFamily, use_rnn: bool | None = None) -> Settings:
    """What a preset changes from the plain defaults. With no preset, the tuned settings."""
    if algo != family(algo):  # nothing is known of what suits it
        return preset_settings(preset, family(algo), kind, use_rnn) | {"optimizer": "adam"}
    if preset == "data_efficient" and algo not in REPLAY_ALGORITHMS:
        raise SettingsError(
            f"--preset=data_efficient reuses steps from a replay, and {algo} has none. Use --algo rainbow."
        )
    if algo in Q_ALGORITHMS:
        return q_preset(preset, algo, kind, use_rnn)
    if preset == "reference":
        if algo == "impala" and use_rnn:  # its LSTM also reads the previous action and reward
            return PUBLISHED[algo][kind] | {"use_prev_action_reward": True}
        return dict(PUBLISHED[algo][kind])
    if preset == "benchmark":
        return SAMPLE_FACTORY | _BENCHMARK_NETWORKS.get(kind, {}) | {"train_for_steps": 1_000_000}
    if use_rnn and kind not in IMAGE_FAMILIES:  # without momentum, a core does not learn to remember from small batches
        return _TUNED[kind] | (_FOR_VECTORS if kind == "discrete" else _FOR_CONTINUOUS)[algo] | {"optimizer": "adam"}
    return _TUNED[kind] | _BY_ALGO[kind][algo]
