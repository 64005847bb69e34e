"""asyncrl beside Sample Factory on doom_battle: frames per second, memory and time to the first update."""

import sys

from side_by_side import SAMPLE_FACTORY_WORK, compare

SAMPLE_FACTORY = "-m sf_examples.vizdoom.train_vizdoom --env=doom_battle --use_rnn=True --wide_aspect_ratio=False"
PEERS = {"sample-factory": f"{SAMPLE_FACTORY} {SAMPLE_FACTORY_WORK}".split()}
TARGETS = {"fps": ("at least", 2.0), "memory_gib": ("at most", 0.8), "first_update_sec": ("at most", 0.5)}

if __name__ == "__main__":
    sys.exit(compare(__doc__, "--algo appo --env doom_battle", PEERS, TARGETS))
