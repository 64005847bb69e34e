"""asyncrl's DQN beside Stable-Baselines3's on Pong: NatureCNN, 8 envs, Adam, and a batch of 32 for every 4 steps."""

import sys

from results import Target
from side_by_side import Peer, compare

from asyncrl.system import machine

PEERS = {"Stable-Baselines3": Peer("stable-baselines3", "stable_baselines3_dqn.py")}
TARGETS = [Target(tuple(PEERS), 2.5 if machine.cpu_has_bf16() else 2)]

if __name__ == "__main__":
    sys.exit(compare(__doc__, {"asyncrl": "--algo dqn --env atari_pong"}, PEERS, TARGETS))
