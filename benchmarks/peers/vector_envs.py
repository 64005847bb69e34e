"""The envs for peers that take any Gymnasium vector env. Pong gets the same fast one that asyncrl uses."""

import gymnasium
from ale_py.vector_env import AtariVectorEnv

ROLLOUT = 32
WORK = {"pong": {"envs": 32, "batch": 1024, "frame_skip": 4}, "cartpole": {"envs": 256, "batch": 2048, "frame_skip": 1}}


def make_envs(task):
    count = WORK[task]["envs"]
    if task == "pong":
        return AtariVectorEnv("pong", count, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    return gymnasium.make_vec("CartPole-v1", count, "sync", same_step, disable_env_checker=True)


def report(task, steps):
    print(f"Total num frames: {steps * WORK[task]['frame_skip']}", flush=True)
