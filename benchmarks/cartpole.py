"""asyncrl beside its peers on CartPole: 256 envs, batch 2048, one pass, and a 64x64 MLP each for policy and value."""

import sys

from results import Target
from side_by_side import WORKERS, Peer, compare

WORK = "--env CartPole-v1 --num_envs 256 --batch_size 2048 --actor_critic_share_weights=False"
OURS = {"asyncrl": f"{WORK} --native_vector_env=False", "asyncrl, native vector env": f"{WORK} --num_workers 1"}
SAMPLE_FACTORY = (
    f"-m sf_examples.train_gym_env --env=CartPole-v1 --use_rnn=False --num_workers={WORKERS} --batched_sampling=True "
    f"--num_envs_per_worker={256 // WORKERS} --batch_size=2048 --encoder_mlp_layers 64 64 --device=cpu"
)
PEERS = {
    "Stable-Baselines3": Peer("stable-baselines3", "stable_baselines3_cartpole.py"),
    "Sample Factory": Peer("sample-factory", SAMPLE_FACTORY, {"OMP_NUM_THREADS": "1"}),
    "RLlib": Peer("rllib", "rllib_ppo.py cartpole"),
    "TorchRL": Peer("torchrl", "torchrl_ppo.py cartpole"),
    "rl_games": Peer("rl-games", "rl_games_ppo.py cartpole"),
}
TARGETS = [Target(("Stable-Baselines3",), bound, ours=name) for name, bound in zip(OURS, (2.5, 12), strict=True)]

if __name__ == "__main__":
    sys.exit(compare(__doc__, OURS, PEERS, TARGETS))
