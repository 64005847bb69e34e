"""Writes sample runs in the current format: `python tests/released/add.py`. Existing ones are never rewritten."""

import json
import os
from pathlib import Path

import numpy as np

import asyncrl
from asyncrl.runs.format import FORMAT_VERSION

TINY = {"serial_mode": True, "seed": 0, "num_envs": 4, "rollout": 8, "batch_size": 32, "train_for_steps": 256}
TINY |= {"encoder_mlp_layers": [8], "device": "cpu"}
LOUD = {"action_init_gain": 1}  # so that the actions depend on the weights
REPLAY = {"replay_start": 64, "replay_capacity": 1000, "replay_ratio": 1, "q_head_layers": [8]}
SMALL_CONVNET = {"encoder_conv_architecture": "convnet_data_efficient", "encoder_conv_mlp_layers": [8]}
SMALL_CONVNET |= {"optimizer": "rmsprop", "precision": "fp32"}
SAMPLES = {
    "appo_gru": {"env": "CartPole-v1", "use_rnn": True, "rnn_size": 8, "use_kl_loss": True, **LOUD},
    "appo_continuous": {"env": "Pendulum-v1", "appo_form": "clipped", **LOUD},
    "r2d2": {"env": "CartPole-v1", "algo": "r2d2", "rnn_size": 8, **LOUD, **REPLAY},
    "rainbow": {"env": "CartPole-v1", "algo": "rainbow", "num_atoms": 5, **REPLAY},
    "appo_soap": {"env": "Pendulum-v1", "optimizer": "soap", **LOUD},
    "dqn_images": {"env": "toy_image", "algo": "dqn", **SMALL_CONVNET, **LOUD, **REPLAY},
    "sac": {"env": "Pendulum-v1", "algo": "sac", "actor_layers": [8], "num_atoms": 5, **LOUD, **REPLAY},
    "ppo_float64": {"env": "InvertedPendulum-v5", "algo": "ppo", "optimizer": "adam", **LOUD},
}

if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    for name, settings in SAMPLES.items():
        folder = Path(f"v{FORMAT_VERSION}_{name}")
        if folder.exists():
            continue
        asyncrl.run(**TINY | settings, train_dir=".", experiment=folder.name)
        for pattern in ("events.*", "train.log", ".lock", "checkpoints/best.pt"):
            for path in folder.glob(pattern):
                path.unlink()
        policy, env = asyncrl.load_policy(folder), asyncrl.make_env(folder)
        (obs, _), state, expected = env.reset(seed=0), None, {"actions": [], "values": []}
        for _ in range(5):
            expected["values"].append(policy.value(obs, state))
            action, state = policy.act(obs, state, deterministic=True)
            expected["actions"].append(np.asarray(action).tolist())
            obs = env.step(action)[0]
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
