"""Envs with unusual scales, and with behaviour that tests the interface between an env and the trainer."""

import multiprocessing
import random
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete


class Quiz(gymnasium.Env):
    """Each of `length` steps asks one of four questions. Chance gets a quarter of the answers right."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,), np.float64), Discrete(4)

    def __init__(self, prize=1.0, wage=0.0, size=1.0, offset=0.0, turn=0, length=1, truncates=False):
        self.prize, self.wage, self.size, self.offset, self.turn = prize, wage, size, offset, turn
        self.length, self.truncates = length, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.right = 0
        return self.ask(), {}

    def ask(self):
        self.question = int(self.np_random.integers(4))
        return self.show(self.question)

    def show(self, question):
        return self.offset + self.size * (np.arange(4) == question)

    def step(self, action):
        right = int(action) == (self.question + self.turn) % 4
        self.t, self.right = self.t + 1, self.right + right
        over, info = self.t == self.length, {"right": self.right / self.t}
        return self.ask(), self.wage + self.prize * right, over and not self.truncates, over and self.truncates, info


class PictureQuiz(Quiz):
    """A stripe of the value `lit` on a background of `dark`, in a Box whose bound is `high`."""

    def __init__(self, dark=0, lit=255, high=255, dtype="uint8", **rest):
        super().__init__(**rest)
        self.dark, self.lit, self.observation_space = dark, lit, Box(0, high, (16, 16, 1), dtype)

    def show(self, question):
        picture = np.full((16, 16, 1), self.dark, self.observation_space.dtype)
        picture[4 * question + 1, 5:11] = self.lit
        return picture


class Dial(Quiz):
    """The best action is `target`."""

    def __init__(self, low, high, target):
        super().__init__()
        self.action_space, self.target = Box(float(low), float(high), (1,)), target

    def step(self, action):
        return self.ask(), -abs(float(action[0]) - self.target), True, False, {}


class Puck(gymnasium.Env):
    """A sliding puck is charged its distance from home. Episodes only ever end at the time limit."""

    observation_space, action_space = Box(-np.inf, np.inf, (6,)), Discrete(5)
    PUSHES = ((0, 0), (0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.home = self.np_random.uniform(-1, 1, 2), self.np_random.uniform(-1, 1, 2)
        self.velocity, self.steps_left = np.zeros(2), 25
        return self.show(), {}

    def show(self):
        return np.float32([*self.velocity, *self.position, *(self.home - self.position)])

    def step(self, action):
        self.position = self.position + self.velocity / 10
        self.velocity = 0.75 * self.velocity + self.PUSHES[action]
        self.steps_left -= 1
        return self.show(), -float(np.linalg.norm(self.home - self.position)), False, not self.steps_left, {}


class MaskMethod(Quiz):
    """Only the first four of ten actions are legal."""

    action_space = Discrete(10)

    def action_masks(self):
        return [action < 4 for action in range(10)]

    def step(self, action):
        assert action < 4
        return super().step(action)


class EmptyHead(Quiz):
    """For question 0, the second head has no legal choice."""

    action_space = MultiDiscrete([4, 3])

    def reset(self, **arguments):
        obs, _ = super().reset(**arguments)
        return obs, {"action_mask": (np.ones(4), np.array([0, 1, 1]) * (self.question > 0))}

    def step(self, action):
        assert (action[1] == 0) == (self.question == 0)
        return super().step(action[0])


class Gambler(Quiz):
    """Draws from every global generator, and from its own space."""

    action_space = Discrete(4)

    def __init__(self):
        super().__init__(wage=random.random())

    def step(self, action):
        luck = random.random() + np.random.rand() + torch.rand(()).item() + self.action_space.sample()
        return self.ask(), self.wage + luck, True, False, {}


class LeavesAThread(Quiz):
    def __init__(self):
        super().__init__()
        threading.Thread(target=time.sleep, args=(900,), daemon=False).start()


class LeavesAProcess(Quiz):
    def __init__(self):
        super().__init__()
        multiprocessing.Process(target=time.sleep, args=(900,)).start()


def _simulate(connection):
    for action in iter(connection.recv, "quit"):
        connection.send(action)


class Remote(Quiz):
    """Its simulator is a function of this file, in a process of its own."""

    def __init__(self, method=None):
        super().__init__()
        self.connection, child_connection = multiprocessing.Pipe()
        multiprocessing.get_context(method).Process(target=_simulate, args=(child_connection,), daemon=True).start()

    def step(self, action):
        self.connection.send(action)
        return super().step(self.connection.recv())

    def close(self):
        self.connection.send("quit")


class Lingers(Quiz):
    """Once it has been trained on, closing takes `seconds`, and then leaves a file. Env `stuck` never closes."""

    def __init__(self, env_index, seconds=0, stuck=None, fails=None):
        super().__init__()
        self.index, self.steps = env_index, 0
        self.seconds, self.fails = 900 if env_index == stuck else seconds, env_index == fails

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def close(self):
        if self.steps > 5:
            if self.fails:
                raise OSError("the licence server is down")
            time.sleep(self.seconds)
            Path(f"closed_{self.index}").touch()
