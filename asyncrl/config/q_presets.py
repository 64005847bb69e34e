"""The Q learners' settings: the parts that make each algorithm, then tuned, published and benchmark values."""

from asyncrl.config.context import IMAGE_FAMILIES, EnvFamily, Settings
from asyncrl.config.published import NATURE_CNN
from asyncrl.config.tuned import ATARI_LEARNING, PIXELS

_DOUBLE: Settings = {"double_q": True}
_APEX: Settings = _DOUBLE | {
    "dueling": True,
    "n_step": 3,
    "prioritized": True,
    "actor_priorities": True,
    "priority_beta_final": None,
    "epsilon_ladder": True,
    "huber_delta": 0.0,
}
_PARTS: dict[str, Settings] = {
    "r2d2": _APEX
    | {
        "use_rnn": True,
        "rnn_type": "lstm",
        "use_prev_action_reward": True,
        "value_rescaling": True,
        "n_step": 5,
        "priority_alpha": 0.9,
        "priority_beta": 0.6,
    },
    "apex": _APEX,
    "rainbow": _DOUBLE
    | {
        "dueling": True,
        "n_step": 3,
        "prioritized": True,
        "priority_alpha": 0.5,
        "noisy": True,
        "distributional": "c51",
    },
    "drqn": _DOUBLE | {"use_rnn": True, "rnn_type": "lstm"},
    "double_dqn": _DOUBLE,
    "c51": {"distributional": "c51"},
    "double_c51": _DOUBLE | {"distributional": "c51"},
    "iqn": {"distributional": "iqn"},
    "double_pal": _DOUBLE,
    "pqn": {"layer_norm": True, "gae_lambda": 0.65, "huber_delta": 0.0},
}
FOLLOW_THE_LIMIT = ("epsilon_decay_steps", "replay_start")
DERIVED = {name for parts in _PARTS.values() for name in parts} | {
    *("epsilon_start", "epsilon_final", "sequence_length", "sequence_overlap", "burn_in", *FOLLOW_THE_LIMIT)
}
_EVERY: Settings = {"nonlinearity": "relu", "max_grad_norm": 10.0}

# Tuned.
_IMAGES: Settings = PIXELS | {
    "num_envs": 16,
    "rollout": 8,
    "learning_rate": 4e-4,
    "adam_eps": 1e-5,
    "epsilon_decay_steps": 100_000,
    "train_for_steps": 5_000_000,
}
_VECTORS: Settings = {
    "policy_init_gain": 2**0.5,
    "num_envs": 16,
    "rollout": 16,
    "learning_rate": 2e-3,
    "lr_schedule": "linear_decay",
    "epsilon_decay_steps": 40_000,
    "huber_delta": 0.0,  # the rare, large errors at an episode's end are what there is to learn from
    "train_for_steps": 200_000,
}
_REPLAY: Settings = {"num_quantiles": 8, "replay_capacity": 200_000}
_REPLAY_IMAGES: Settings = _REPLAY | {
    "batch_size": 64,
    "replay_ratio": 4.0,
    "replay_start": 10_000,
    "target_update_every": 250,
}
_REPLAY_VECTORS: Settings = _REPLAY | {
    "batch_size": 256,
    "replay_ratio": 8.0,
    "replay_start": 2000,
    # Values must travel far back in few updates. Without the norm, they then overshoot several times over.
    "target_update_every": 10,
    "layer_norm": True,
}
_TUNED_SEQUENCES: Settings = {"sequence_length": 8, "rollout": 8, "batch_size": 256}
_R2D2: Settings = {"sequence_length": 16, "sequence_overlap": 8, "burn_in": 4}
_R2D2_IMAGES: Settings = _R2D2 | {"replay_ratio": 2.0, "target_update_every": 100}
_R2D2_VECTORS: Settings = _R2D2 | {"batch_size": 512}
_REPLAY_ATARI: Settings = ATARI_LEARNING | {
    "batch_size": 256,
    "replay_ratio": 2.0,  # the learner and the emulators are then about equally busy
    "learning_rate": 1e-3,
    "target_update_every": 25,  # a reward comes many steps after the move that earned it, and there are few updates
    "epsilon_decay_steps": 50_000,
    "noisy_sigma": 0.1,
}
_PQN_IMAGES: Settings = {"num_envs": 32, "rollout": 32, "batch_size": 128, "num_epochs": 2}
_PQN_VECTORS: Settings = {"num_envs": 32, "rollout": 32, "batch_size": 128, "num_epochs": 4, "train_for_steps": 500_000}

# Published. Periods are in updates.
_NATURE: Settings = NATURE_CNN | {
    "normalize_input": False,
    "encoder_mlp_layers": (256, 256),
    "action_init_gain": 1.0,
    "rnn_type": "lstm",
    "rnn_size": 512,
    "train_for_steps": 50_000_000,
}
_STREAMS: Settings = {"encoder_conv_mlp_layers": (), "q_head_layers": (512,)}
# Mnih et al. 2015, van Hasselt et al. 2016, Bellemare et al. 2017 and Dabney et al. 2018, as released in DQN Zoo.
_DQN: Settings = {
    "num_envs": 1,
    "rollout": 4,
    "batch_size": 32,
    "target_update_every": 2500,
    "optimizer": "centered_rmsprop",
    "learning_rate": 2.5e-4,
    "rmsprop_decay": 0.95,
    "rmsprop_eps": 0.01 / 32**2,
    "max_grad_norm": 0.0,
    "epsilon_final": 0.1,
    "eval_epsilon": 0.05,
}
_DOUBLE_DQN: Settings = _DQN | {"target_update_every": 7500, "epsilon_final": 0.01, "eval_epsilon": 0.01}
_C51: Settings = _DQN | {
    "optimizer": "adam",
    "adam_eps": 0.01 / 32,
    "max_grad_norm": 10.0,
    "epsilon_final": 0.01,
    "eval_epsilon": 0.001,
}
_SHORT_SEQUENCES: Settings = {"sequence_length": 10, "rollout": 10}
_PUBLISHED: dict[str, Settings] = {
    "double_dqn": _DOUBLE_DQN,
    "double_pal": _DOUBLE_DQN,
    "c51": _C51,
    "double_c51": _C51,
    "iqn": _C51 | _STREAMS | {"learning_rate": 5e-5, "max_grad_norm": 0.0},
    # Hessel et al. 2018, as released by Kai Arulkumaran.
    "rainbow": _C51
    | _STREAMS
    | {
        "replay_start": 20_000,
        "target_update_every": 2000,
        "learning_rate": 6.25e-5,
        "adam_eps": 1.5e-4,
        "noisy_sigma": 0.1,
    },
    # Hausknecht and Stone 2015, as released in ChainerRL.
    "drqn": _DOUBLE_DQN
    | {
        "encoder_conv_mlp_layers": (),
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "adam_eps": 1e-4,
        "eval_epsilon": 0.001,
    },
    # Horgan et al. 2018. Its learner trained on 9,700 steps a second while the actors collected 12,500.
    "apex": _STREAMS
    | {
        "num_envs": 360,
        "batch_size": 512,
        "replay_capacity": 2_000_000,
        "replay_ratio": 0.78,
        "target_update_every": 2500,
        "optimizer": "centered_rmsprop",
        "learning_rate": 6.25e-5,
        "rmsprop_decay": 0.95,
        "rmsprop_eps": 1.5e-7,
        "max_grad_norm": 40.0,
        "train_for_steps": 1_000_000_000,
    },
    # Kapturowski et al. 2019, as released in SEED RL and Acme. They sum the loss over 80 steps, and ours is a mean.
    "r2d2": {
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
    },
    # Gallici et al. 2024, as released in PureJaxQL.
    "pqn": {
        "num_envs": 128,
        "batch_size": 128,
        "num_epochs": 2,
        "optimizer": "radam",
        "learning_rate": 2.5e-4,
        "adam_eps": 1e-8,
        "epsilon_final": 0.001,
        "epsilon_decay_steps": 5_000_000,
    },
}
# `benchmark` builds on the tables above, and its work must stay the same. These are for `reference` alone.
_REFERENCE: dict[str, Settings] = {"iqn": {"replay_start": 20_000}, "pqn": {"eval_epsilon": 0.0}}
_R2D2_PROTOCOL: Settings = {"atari_episodic_life": False, "atari_full_action_space": True}
_PQN_CARTPOLE: Settings = {
    "num_envs": 32,
    "rollout": 64,
    "num_epochs": 4,
    "learning_rate": 1e-4,
    "lr_schedule": "linear_decay",
    "gae_lambda": 0.95,
    "reward_scale": 0.1,
    "epsilon_final": 0.2,
    "epsilon_decay_steps": 100_000,
    "train_for_steps": 500_000,
}
# van Hasselt et al. 2019.
_DATA_EFFICIENT: Settings = _C51 | {
    "encoder_conv_architecture": "convnet_data_efficient",
    "encoder_conv_mlp_layers": (),
    "q_head_layers": (256,),
    "rnn_size": 256,
    "noisy_sigma": 0.1,
    "epsilon_ladder": False,  # it has one env
    "replay_capacity": 100_000,
    "replay_start": 1600,
    "replay_ratio": 32.0,
    "target_update_every": 2000,
    "learning_rate": 1e-4,
    "adam_eps": 1.5e-4,
    "epsilon_decay_steps": 50_000,
    "train_for_steps": 100_000,
}
_BENCHMARK: Settings = {"num_envs": 8, "optimizer": "adam", "learning_rate": 1e-4, "train_for_steps": 1_000_000}


def q_preset(preset: str | None, algo: str, kind: EnvFamily, use_rnn: bool | None) -> Settings:
    parts = _PARTS.get(algo, {})
    sequences = algo != "pqn" and bool(use_rnn or parts.get("use_rnn"))  # without its core, r2d2 keeps its sequences
    if preset is None:
        return _EVERY | parts | _tuned(algo, kind, sequences)
    s = _EVERY | _NATURE | parts
    if preset == "data_efficient":
        s |= _DATA_EFFICIENT | ({"n_step": 20} if algo == "rainbow" else {})
        return s | ({"sequence_length": 4} if sequences else {})
    s |= _PUBLISHED.get(algo, _DQN)
    if sequences and algo != "r2d2":
        s |= _SHORT_SEQUENCES | ({} if algo == "apex" else {"batch_size": 320, "replay_ratio": 80.0})
    if algo == "r2d2" and kind == "atari":
        s["atari_clip_rewards"] = False
    if preset == "benchmark":
        return s | _BENCHMARK | ({} if algo == "pqn" else {"replay_capacity": 100_000, "replay_start": 1000})
    s |= _REFERENCE.get(algo, {})
    if algo == "r2d2" and kind == "atari":
        s |= _R2D2_PROTOCOL
    if algo == "pqn" and kind not in IMAGE_FAMILIES:
        s |= _PQN_CARTPOLE
    return s


def _tuned(algo: str, kind: EnvFamily, sequences: bool) -> Settings:
    images = kind in IMAGE_FAMILIES
    s = _IMAGES if images else _VECTORS
    if algo == "pqn":
        return s | (_PQN_IMAGES if images else _PQN_VECTORS)
    s = s | (_REPLAY_IMAGES if images else _REPLAY_VECTORS) | (_TUNED_SEQUENCES if sequences else {})
    if algo == "r2d2":
        s |= _R2D2_IMAGES if images else _R2D2_VECTORS
    if kind == "atari":
        return s | _REPLAY_ATARI
    return s | ({"replay_capacity": 100_000} if images else {})  # colour frames and whole stacks take 4 times the room
