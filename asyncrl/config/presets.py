"""Settings by kind of env: the tuned defaults, and the named presets."""

from typing import Any, Literal

Kind = Literal["doom", "pixels", "continuous", "discrete"]
Settings = dict[str, Any]

_PIXELS: Settings = {
    "nonlinearity": "relu",
    "policy_init_gain": 2**0.5,
    "pixel_mean": 64.0,
    "pixel_scale": 48.0,
    "rnn_size": 256,
    "exploration_loss_coeff": 0.005,
    "train_for_steps": 10_000_000,
}
_VECTORS: Settings = {
    "actor_critic_share_weights": False,
    "policy_init_gain": 2**0.5,
    "circular_buffer_size": 2,
    "num_epochs": 4,
    "learning_rate": 1e-3,
    "lr_schedule": "linear_decay",
    "max_grad_norm": 1.0,
    "ppo_clip_ratio": 0.2,
}
_TUNED: dict[Kind, Settings] = {
    "doom": _PIXELS
    | {"use_rnn": True, "gamma": 0.98, "gae_lambda": 0.9, "value_loss_coeff": 1.0, "train_for_steps": 25_000_000},
    "pixels": _PIXELS,
    # Once a task is solved its advantages are noise. Standardised, that noise would walk the policy away again.
    "discrete": _VECTORS | {"normalize_advantages": False, "train_for_steps": 500_000},
    "continuous": _VECTORS | {"exploration_loss_coeff": 0.0, "train_for_steps": 1_000_000},
}

# Petrenko et al. 2020, as released in Sample Factory 2.
_SAMPLE_FACTORY: Settings = {
    "appo_form": "clipped",
    "batch_size": 1024,
    "learning_rate": 1e-4,
    "ppo_clip_ratio": 0.1,
    "ppo_clip_value": 1.0,
    "action_init_gain": 1.0,
    "rnn_size": 512,
}
_SAMPLE_FACTORY_DOOM: Settings = _SAMPLE_FACTORY | {
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": (512,),
    "encoder_mlp_layers": (128, 128),
    "nonlinearity": "elu",
    "use_rnn": True,
    "ppo_clip_value": 0.2,
    "exploration_loss": "symmetric_kl",
    "exploration_loss_coeff": 0.001,
}
_NATURE_CNN: Settings = {
    "encoder_conv_architecture": "convnet_atari",
    "encoder_conv_mlp_layers": (512,),
    "nonlinearity": "relu",
}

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
_IMPACT_PONG: Settings = {
    "num_envs": 256,
    "batch_size": 750,
    "circular_buffer_size": 4,
    "num_epochs": 2,
    "ppo_clip_ratio": 0.3,
    "value_loss_coeff": 0.5,
    "max_grad_norm": 10.0,
}
_IMPACT_HALF_CHEETAH: Settings = {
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

_BENCHMARK: Settings = _SAMPLE_FACTORY | {"train_for_steps": 1_000_000}
_NAMED: dict[str, dict[Kind, Settings]] = {
    "reference": {
        "doom": _SAMPLE_FACTORY_DOOM
        | {"batch_size": 2048, "num_envs": 400, "max_grad_norm": 0.0, "train_for_steps": 1_000_000_000},
        "pixels": _IMPACT | _NATURE_CNN | _IMPACT_PONG,
        "discrete": _IMPACT,
        "continuous": _IMPACT | _IMPACT_HALF_CHEETAH,
    },
    "benchmark": {
        "doom": _BENCHMARK | _SAMPLE_FACTORY_DOOM,
        "pixels": _BENCHMARK | _NATURE_CNN,
        "discrete": _BENCHMARK,
        "continuous": _BENCHMARK,
    },
}


def preset_settings(preset: str | None, kind: Kind) -> Settings:
    """What a preset changes from the plain defaults. With no preset, the tuned settings."""
    return dict(_NAMED[preset][kind] if preset else _TUNED[kind])
