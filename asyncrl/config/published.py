"""Each algorithm's settings as published, by kind of env: `--preset reference`."""

from asyncrl.config.context import ENV_FAMILIES, IMAGE_FAMILIES, EnvFamily, Settings

# Petrenko et al. 2020, as released in Sample Factory 2.
SAMPLE_FACTORY: Settings = {
    "appo_form": "clipped",
    "batch_size": 1024,
    "learning_rate": 1e-4,
    "ppo_clip_ratio": 0.1,
    "ppo_clip_value": 1.0,
    "action_init_gain": 1.0,
    "rnn_size": 512,
}
SAMPLE_FACTORY_DOOM: Settings = SAMPLE_FACTORY | {
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": (512,),
    "encoder_mlp_layers": (128, 128),
    "nonlinearity": "elu",
    "use_rnn": True,
    "ppo_clip_value": 0.2,
    "exploration_loss": "symmetric_kl",
    "exploration_loss_coeff": 0.001,
}
NATURE_CNN: Settings = {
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

_UNNORMALISED: Settings = {
    "normalize_advantages": False,
    "normalize_input": False,
    "normalize_returns": False,
    "gae_lambda": 1.0,
    "exploration_loss_coeff": 0.01,
    "rnn_type": "lstm",
    "rnn_size": 256,
    "train_for_steps": 10_000_000,
}
# Espeholt et al. 2018, as released in Acme. Its value loss is half the squared error too.
_IMPALA: Settings = _UNNORMALISED | {
    "rollout": 20,
    "batch_size": 640,
    "learning_rate": 2e-4,
    "action_init_gain": 1.0,
    "adam_beta1": 0.0,
    "adam_beta2": 0.99,
    "adam_eps": 1e-8,
    "value_loss_coeff": 0.25,
    "max_grad_norm": 40.0,
}
_RESNET: Settings = {"encoder_conv_architecture": "resnet_impala", "nonlinearity": "relu"}

# Mnih et al. 2016 and Schulman et al. 2017, as released in ChainerRL.
_A2C: Settings = _UNNORMALISED | {
    "num_envs": 16,
    "rollout": 5,
    "optimizer": "rmsprop",
    "learning_rate": 7e-4,
    "max_grad_norm": 0.5,
}
_A3C: Settings = _A2C | {
    "num_workers": 16,
    "rmsprop_eps": 0.1,
    "lr_schedule": "linear_decay",
    "value_loss_coeff": 0.25,
    "max_grad_norm": 40.0,
}
_A3C_ATARI: Settings = {
    "encoder_conv_architecture": "convnet_a3c",
    "encoder_conv_mlp_layers": (256,),
    "nonlinearity": "relu",
    "action_init_gain": 1.0,
    "max_grad_norm": 40.0,
    "train_for_steps": 80_000_000,
}
_PPO: Settings = {"normalize_returns": False, "adam_eps": 1e-5, "value_loss_coeff": 1.0, "max_grad_norm": 0.5}
_PPO_ATARI: Settings = _PPO | {
    "num_envs": 8,
    "rollout": 128,
    "num_epochs": 4,
    "batch_size": 256,
    "ppo_clip_ratio": 0.1,
    "learning_rate": 2.5e-4,
    "rnn_size": 512,
    "lr_schedule": "linear_decay",
    "exploration_loss_coeff": 0.01,
    "train_for_steps": 10_000_000,
}
_PPO_MUJOCO: Settings = _PPO | {
    "actor_critic_share_weights": False,
    "num_envs": 1,
    "rollout": 2048,
    "num_epochs": 10,
    "batch_size": 64,
    "ppo_clip_ratio": 0.2,
    "learning_rate": 3e-4,
    "exploration_loss_coeff": 0.0,
    "gamma": 0.995,
    "gae_lambda": 0.97,
    "train_for_steps": 2_000_000,
}


def _by_kind(images: Settings, vectors: Settings) -> dict[EnvFamily, Settings]:
    return {kind: images if kind in IMAGE_FAMILIES else vectors for kind in ENV_FAMILIES}


PUBLISHED: dict[str, dict[EnvFamily, Settings]] = {
    "appo": {
        "doom": SAMPLE_FACTORY_DOOM
        | {"batch_size": 2048, "num_envs": 400, "max_grad_norm": 0.0, "train_for_steps": 1_000_000_000},
        "atari": _IMPACT | _IMPACT_PONG | {"atari_frame_size": 42},
        "pixels": _IMPACT | _IMPACT_PONG | NATURE_CNN,
        "continuous": _IMPACT | _IMPACT_HALF_CHEETAH,
        "discrete": _IMPACT,
    },
    "impala": _by_kind(_IMPALA | _RESNET, _IMPALA),
    "ppo": _by_kind(_PPO_ATARI | NATURE_CNN, _PPO_MUJOCO),
    "a2c": _by_kind(_A2C | _A3C_ATARI, _A2C),
    "a3c": _by_kind(_A3C | _A3C_ATARI, _A3C),
}
