"""Envs as users write them, well and badly."""

import ctypes
import os
import subprocess
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.wrappers import TransformObservation

from asyncrl.envs.toys import MemoryToy


class Counter(gymnasium.Env):
    """Observes [episode, step] in one reused array, and pays 1 a step."""

    observation_space = Box(0, np.inf, (2,))
    action_space = Discrete(2)

    def __init__(self, length=3, truncate=False):
        self.length, self.truncate = length, truncate
        self.obs = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.obs[0] + 1, 0
        return self.obs, {}

    def step(self, action):
        self.obs[1] += 1
        ended = self.obs[1] == self.length
        return self.obs, 1.0, ended and not self.truncate, ended and self.truncate, {}


class Forever(Counter):
    """Always looks the same, and is cut off every `length` steps."""

    def reset(self, *, seed=None, options=None):
        return 0 * super().reset(seed=seed)[0], {}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return 0 * obs, reward, False, terminated or truncated, info


class Faulty(Counter):
    """Env 0 fails on step `at` after it is built: once if there is a `marker` file to note that in, else always."""

    def __init__(self, env_index, how="raise", at=2, marker=None, length=3):
        super().__init__(length)
        self.how, self.marker = how, marker and Path(marker)
        self.countdown = at if env_index == 0 else -1

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.countdown -= 1
        if self.countdown or (self.marker and self.marker.exists()):
            return obs, reward, *rest
        if self.marker:
            self.marker.touch()
        if self.how == "raise":
            raise ValueError("the simulator blew up")
        if self.how == "hang":
            time.sleep(1000)
        if self.how == "hang_in_c":  # no signal handler runs, and with the GIL, no thread either
            return wait_for_a_mutex(ctypes.CDLL(None))
        if self.how == "hang_with_the_gil":
            return wait_for_a_mutex(ctypes.PyDLL(None))
        if self.how == "segfault":
            ctypes.string_at(0)
        if self.how == "exit":
            os._exit(7)
        if self.how == "slow":
            time.sleep(3)
            return obs, reward, *rest
        bad = {"nan_obs": (obs * np.nan, reward), "inf_reward": (obs, np.inf), "shape": (obs[:1], reward)}
        return *bad[self.how], *rest


def wait_for_a_mutex(libc):
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


class WithAnEngine(Counter):
    """Talks to a child process on every step."""

    def __init__(self):
        super().__init__()
        self.engine = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def step(self, action):
        self.engine.stdin.write(b".")
        assert self.engine.stdout.read(1), "the engine is gone"
        return super().step(action)

    def close(self):
        self.engine.kill()
        self.engine.wait()


def slow_to_start(seconds, engine=False):
    if engine:
        subprocess.Popen(["sleep", "1000"])
    time.sleep(seconds)
    return Counter()


def crashes_in_evaluation(env_index, marker):
    if env_index >= 4 and not Path(marker).exists():
        Path(marker).touch()
        os._exit(7)
    return Counter()


class ForcedWait(MemoryToy):
    """Until its last step only one action is legal, so the previous action cannot hand the cue on."""

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"action_mask": [1, 0, 0, 0]}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": [1, *[self.t == self.length - 1] * 3]}


def cartpole_without_velocities():
    return TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], Box(-np.inf, np.inf, (2,)))


def fails_in_a_worker(env_index):
    if env_index == 1:
        raise OSError("no licence for a second copy")
    return Counter()


def fails_at_once():
    raise OSError("no licence at all")


def text_observations():
    env = Counter()
    env.observation_space = Dict(words=Text(5))
    return env


def wrong_shape():
    env = Counter()
    env.observation_space = Box(0, 1, (3,))
    return env


def not_an_env():
    return [Counter()]


class Closing(Counter):
    """Leaves a file when it is closed."""

    def __init__(self, env_index, folder, seconds=0):
        super().__init__()
        self.file, self.seconds = Path(folder) / f"closed_{env_index}", seconds * (env_index == 3)

    def close(self):
        time.sleep(self.seconds)
        self.file.touch()


class Chatty(Counter):
    def step(self, action):
        print("from Python")
        os.write(1, b"from C\n")
        return super().step(action)


class Slow(Counter):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)


class Telling(gymnasium.Env):
    """Observes and reports more than can be used."""

    observation_space = Dict(body=Dict(position=Box(0, 1, (2,)), speed=Box(0, 1, (1,))), words=Text(5))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        info = {"step": self.t, "lock": threading.Lock(), "map": np.zeros(10**4)}
        if self.t == 1:
            info["stats"] = {"early": np.float32(7)}
        return self.observation_space.sample(), 1.0, self.t == 3, False, info


class Masked(gymnasium.Env):
    """Raises on an illegal action, and allows none on its final observation."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(4, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def observe(self):
        self.mask = np.roll([1, 1, 0, 0], self.np_random.integers(4)) * (self.t < 3)
        return np.zeros(1, np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action + 1], "illegal action"
        self.t += 1
        obs, info = self.observe()
        return obs, 1.0, False, self.t == 3, info


class Nested(gymnasium.Env):
    """Every kind of space. It raises on an action outside its own."""

    observation_space = Dict(
        camera=Box(0, 255, (3, 40, 48), np.uint8),
        depth=Box(0, 1, (20, 20, 1)),
        parts=Tuple([Discrete(3, start=-1), Dict(bits=MultiBinary(3), dials=MultiDiscrete([2, 4], start=[1, 0]))]),
        grid=Box(-1, 1, (2, 3), np.float64),
    )
    action_space = Dict(
        push=Box(np.float32([0, -np.inf]), np.float32([5, np.inf])),
        rest=Tuple([Discrete(3, start=-1), MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 5, False, {}


if "Counter-v0" not in gymnasium.registry:
    gymnasium.register("Counter-v0", Counter, max_episode_steps=2)
