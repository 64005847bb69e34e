"""asyncrl beside its peers on Pong."""

import sys

from results import Target
from side_by_side import KEEP_FREED_MEMORY, SAMPLE_FACTORY_WORK, Peer, compare

from asyncrl.system import machine

SAMPLE_FACTORY = (
    "sample_factory_atari.py --env=atari_pong --worker_num_splits=2 --async_rl=True --rollout=32 --num_epochs=1 "
    f"--num_batches_per_epoch=1 {SAMPLE_FACTORY_WORK}"
)
AS_INSTALLED = {
    "Sample Factory": Peer("sample-factory", SAMPLE_FACTORY),
    "Stable-Baselines3": Peer("stable-baselines3", "stable_baselines3_pong.py"),
    "RLlib": Peer("rllib", "rllib_ppo.py pong"),
    "TorchRL": Peer("torchrl", "torchrl_ppo.py pong"),
    "rl_games": Peer("rl-games", "rl_games_ppo.py pong"),
}
TUNED = {
    "Sample Factory, tuned": Peer("sample-factory", f"{SAMPLE_FACTORY} --normalize_input=False", KEEP_FREED_MEMORY)
}
TARGETS = [Target(tuple(AS_INSTALLED), 3.5 if machine.cpu_has_bf16() else 2.1)]

if __name__ == "__main__":
    sys.exit(compare(__doc__, {"asyncrl": "--algo appo --env atari_pong"}, AS_INSTALLED | TUNED, TARGETS))
