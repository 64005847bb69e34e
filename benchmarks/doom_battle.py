"""asyncrl beside Sample Factory on doom_battle: frames per second, memory and time to the first update."""

import sys

from results import Target
from side_by_side import KEEP_FREED_MEMORY, SAMPLE_FACTORY_WORK, Peer, compare

from asyncrl.system import machine

WORK = "-m sf_examples.vizdoom.train_vizdoom --env=doom_battle --use_rnn=True --wide_aspect_ratio=False "
PEERS = {
    "Sample Factory": Peer("sample-factory", WORK + SAMPLE_FACTORY_WORK),
    "Sample Factory, tuned": Peer(
        "sample-factory", f"{WORK}{SAMPLE_FACTORY_WORK} --normalize_input=False", KEEP_FREED_MEMORY
    ),
}
TARGETS = [
    Target(("Sample Factory",), 3.8 if machine.cpu_has_bf16() else 2.4),
    Target(("Sample Factory, tuned",), 2.7 if machine.cpu_has_bf16() else 1.6),
    Target(("Sample Factory",), 0.8, "memory_gib"),
    Target(("Sample Factory",), 0.5, "first_update_sec"),
]

if __name__ == "__main__":
    sys.exit(compare(__doc__, {"asyncrl": "--algo appo --env doom_battle --reward_info []"}, PEERS, TARGETS))
