"""asyncrl's PPO beside rsl_rl's on 4,096 torch cart-poles: 64x64 ELU MLPs, 24 steps, 5 epochs of 4 minibatches."""

import sys

from results import Target
from side_by_side import HERE, Peer, compare

WORK = (
    f"--algo ppo --env {HERE.parent}/examples/tensor_env.py:CartPoles --num_envs 4096 --rollout 24 --num_epochs 5 "
    "--batch_size 24576 --nonlinearity elu --actor_critic_share_weights=False"
)
PEERS = {"rsl_rl": Peer("rsl-rl", "rsl_rl_cart_poles.py")}

if __name__ == "__main__":
    sys.exit(compare(__doc__, {"asyncrl": WORK}, PEERS, [Target(tuple(PEERS), 1.5)]))
