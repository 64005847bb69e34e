"""asyncrl's DQN beside Stable-Baselines3's on Pong: NatureCNN, 8 envs, Adam, and a batch of 32 for every 4 steps."""

import sys

from side_by_side import HERE, compare

from asyncrl import machine

PEERS = {"stable-baselines3": [str(HERE / "peers/stable_baselines3_dqn.py")]}
TARGETS = {"fps": ("at least", 2.5 if machine.cpu_has_bf16() else 1.5)}

if __name__ == "__main__":
    sys.exit(compare(__doc__, "--algo dqn --env atari_pong", PEERS, TARGETS))
