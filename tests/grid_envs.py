"""Tasks on small grids."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Neighbour(gymnasium.Env):
    """Name the side of the marker on which the target lies, among other objects. Chance scores 0.25."""

    action_space = Discrete(4)
    MARKER, TARGET, OTHERS = 2, 1, (0, 0, 0, 0, 0, 0, 3)

    def __init__(self, shape=(7, 7, 3), codes=True):
        self.codes = codes
        self.observation_space = Box(0, 255, shape, np.uint8) if codes else Box(0, 1, shape, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        height, width, channels = self.observation_space.shape
        cells = np.take(self.OTHERS, self.np_random.integers(len(self.OTHERS), size=(height, width)))
        row, column, self.side = self.np_random.integers((1, 1, 0), (height - 1, width - 1, 4))
        down, right = ((0, 1), (1, 0), (0, -1), (-1, 0))[self.side]
        cells[row, column], cells[row + down, column + right] = self.MARKER, self.TARGET
        layers = [cells * (i == 0) if self.codes else cells == i + 1 for i in range(channels)]
        self.obs = np.stack(layers, -1).astype(self.observation_space.dtype)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.side), True, False, {}
