"""asyncrl beside Sample Factory and Stable-Baselines3 on Pong."""

import sys

from side_by_side import HERE, SAMPLE_FACTORY_WORK, compare

SAMPLE_FACTORY = (
    "--env=atari_pong --worker_num_splits=2 --async_rl=True --rollout=32 --num_epochs=1 --num_batches_per_epoch=1 "
    + SAMPLE_FACTORY_WORK
)
PEERS = {
    "sample-factory": [str(HERE / "peers/sample_factory_atari.py"), *SAMPLE_FACTORY.split()],
    "stable-baselines3": [str(HERE / "peers/stable_baselines3_pong.py")],
}

if __name__ == "__main__":
    sys.exit(compare(__doc__, "--algo appo --env atari_pong", PEERS, {"fps": ("at least", 1.8)}))
