"""asyncrl beside Sample Factory on doom_battle, with a GPU and as many envs as the cores can step."""

import sys

from doom_battle import WORK
from results import Target
from side_by_side import Peer, compare

from asyncrl.system import machine

CORES, ENVS_PER_CORE, BATCH = machine.usable_cores(), 12, 2048
OURS = "--algo appo --env doom_battle --reward_info [] "
OURS += f"--device cuda --num_envs {CORES * ENVS_PER_CORE} --batch_size {BATCH}"
THEIRS = f"{WORK} --device=gpu --num_workers={CORES} --num_envs_per_worker={ENVS_PER_CORE} --batch_size={BATCH}"

if __name__ == "__main__":
    peers = {"Sample Factory": Peer("sample-factory", THEIRS)}
    sys.exit(compare(__doc__, {"asyncrl": OURS}, peers, [Target(("Sample Factory",), 1)]))
