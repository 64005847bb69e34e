"""A game for two, by PettingZoo's parallel API. Each cycle leaves a wall behind it, and the first to crash loses.

asyncrl train --env examples/light_cycles.py:LightCycles --self_play pool --train_for_steps 200K --experiment cycles
asyncrl evaluate train_dir/cycles --env examples/light_cycles.py:LightCycles --opponent random --episodes 200
"""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

HEADINGS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
COLOURS = np.array([(20, 20, 30), (90, 90, 100), (240, 140, 40), (60, 160, 240)], np.uint8)
SIGHT = 3


class LightCycles(ParallelEnv):
    def __init__(self, size=9, render_mode=None):
        self.possible_agents = ["orange", "blue"]
        self.size, self.render_mode, self.metadata = size, render_mode, {"render_fps": 4}
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        return Box(0, 1, (2 * (2 * SIGHT + 1) ** 2,))

    def action_space(self, agent):
        return Discrete(3)  # left, straight on, right

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.grid = np.pad(np.zeros((self.size, self.size), int), SIGHT + 1, constant_values=1)
        cells = self.random.choice(self.size**2, 2, replace=False)
        self.places = np.column_stack(np.divmod(cells, self.size)) + SIGHT + 1
        self.headings = self.random.integers(4, size=2)
        self.grid[*self.places.T] = 2, 3
        return self.views(), {agent: {} for agent in self.agents}

    def step(self, actions):
        players = self.possible_agents
        self.headings = (self.headings + [actions[agent] - 1 for agent in players]) % 4
        self.places += HEADINGS[self.headings]
        crashed = (self.grid[*self.places.T] > 0) | (self.places[0] == self.places[1]).all()
        self.grid[*self.places.T] = 2, 3
        over = bool(crashed.any())
        self.agents = [] if over else self.agents
        # A crash always costs a point. If a draw were free, the weaker cycle would learn to ram the other.
        rewards = {agent: -1.0 if crashed[i] else float(over) for i, agent in enumerate(players)}
        return (
            self.views(),
            rewards,
            dict.fromkeys(players, over),
            dict.fromkeys(players, False),
            {a: {} for a in players},
        )

    def views(self):
        """What is around each, with its heading up: what it would crash into, and where the cycles are."""
        planes = np.zeros((*self.grid.shape, 2), np.float32)
        planes[..., 0] = self.grid > 0
        planes[*self.places.T, 1] = 1
        return {
            agent: np.rot90(planes[y - SIGHT : y + SIGHT + 1, x - SIGHT : x + SIGHT + 1], heading).ravel()
            for agent, (y, x), heading in zip(self.possible_agents, self.places, self.headings, strict=True)
        }

    def render(self):
        return COLOURS[self.grid[SIGHT:-SIGHT, SIGHT:-SIGHT]].repeat(32, 0).repeat(32, 1)
