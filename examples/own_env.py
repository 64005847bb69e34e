"""Train on an env of your own, then use the policy.

python examples/own_env.py
asyncrl train --env examples/own_env.py:Grid --env_kwargs '{"size": 8}'
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import asyncrl

MOVES = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])


class Grid(gymnasium.Env):
    """Walk to a goal that is somewhere else in each episode."""

    def __init__(self, size=5):
        self.size = size
        place = Box(0, size - 1, (2,))
        self.observation_space = Dict(agent=place, goal=place)
        self.action_space = Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.agent, self.goal = np.stack(divmod(cells, self.size), axis=1)
        self.steps = 0
        return {"agent": self.agent, "goal": self.goal}, {}

    def step(self, action):
        self.agent = np.clip(self.agent + MOVES[action], 0, self.size - 1)
        self.steps += 1
        arrived = bool((self.agent == self.goal).all())
        out_of_time = self.steps >= 4 * self.size
        return {"agent": self.agent, "goal": self.goal}, 1.0 if arrived else -0.05, arrived, out_of_time, {}


if __name__ == "__main__":  # needed, because each worker process imports this file
    result = asyncrl.run(env=Grid, seed=0, train_for_steps=100_000)
    policy = asyncrl.load_policy(result.run_dir)

    env, arrivals = Grid(), 0
    for seed in range(20):
        (obs, _), state, arrived, out_of_time = env.reset(seed=seed), None, False, False
        while not (arrived or out_of_time):
            action, state = policy.act(obs, state)
            obs, _, arrived, out_of_time, _ = env.step(action)
        arrivals += arrived
    print(f"Reached the goal in {arrivals} of 20 episodes.")
