"""Multi-agent envs, as users would write them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Shifts:
    """Each agent is present from its first step to its last, sees the clock and earns its number plus 1."""

    def __init__(self, shifts=((0, 2), (1, 4)), truncate=False, breaks_at=None):
        self.possible_agents = [f"worker_{i}" for i in range(len(shifts))]
        self.shifts, self.truncate = dict(zip(self.possible_agents, shifts, strict=True)), truncate
        self.breaks_at, self.steps = breaks_at, 0

    def observation_space(self, agent):
        return Box(0, 100, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = [agent for agent, (start, _) in self.shifts.items() if start == 0]
        return {agent: np.float32([10]) for agent in self.agents}, {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == self.breaks_at:
            raise OSError("the referee left")
        self.agents = [agent for agent, (start, end) in self.shifts.items() if start <= self.t < end]
        reported = {*actions, *self.agents}
        ended, never = {agent: agent not in self.agents for agent in reported}, dict.fromkeys(reported, False)
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in actions}
        flags = (never, ended) if self.truncate else (ended, never)
        return {agent: np.float32([10 + self.t]) for agent in reported}, rewards, *flags, {}

    def close(self):
        pass


class Echo(ParallelEnv):
    """Each agent earns 1 for naming the sign that it is shown. With `masked`, one wrong answer is forbidden."""

    def __init__(self, signs=(3, 3), masked=False):
        self.possible_agents = [f"caller_{i}" for i in range(len(signs))]
        self.signs, self.masked = dict(zip(self.possible_agents, signs, strict=True)), masked
        self.reward_shaping = {agent: {"right": 1.0} for agent in self.possible_agents}
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        sign = Discrete(self.signs[agent])
        return Dict(observation=sign, action_mask=MultiBinary(self.signs[agent])) if self.masked else sign

    def action_space(self, agent):
        return Discrete(self.signs[agent])

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.shown = {agent: int(self.random.integers(count)) for agent, count in self.signs.items()}
        return {agent: self.view(agent) for agent in self.agents}, {}

    def step(self, actions):
        assert not self.masked or all(self.view(agent)["action_mask"][x] for agent, x in actions.items())
        self.agents = []
        rewards = {a: (x == self.shown[a]) * self.reward_shaping[a]["right"] for a, x in actions.items()}
        infos = {agent: {"pay": self.reward_shaping[agent]["right"]} for agent in actions}
        return {}, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), infos

    def view(self, agent):
        count, shown = self.signs[agent], self.shown[agent]
        mask = np.int8(np.arange(count) != (shown + 1) % count)
        return {"observation": shown, "action_mask": mask} if self.masked else shown


def turn_based():
    env = Echo()
    env.metadata, env.render_mode = {"name": "echo"}, None
    return parallel_to_aec(env)


class Scripted:
    """An AEC game whose agents move in `order`. An observation is the turn's number, from 1.

    Every move pays its agent 1, and each other agent 10 times the turn's number. `fault` strikes in each env's turn 3.
    """

    agent_iter = None

    def __init__(self, order="abab", truncate=False, fault=None):
        self.possible_agents, self.order, self.truncate, self.fault = sorted(set(order)), order, truncate, fault

    def observation_space(self, agent):
        return Box(0, 10_000, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.turn = list(self.possible_agents), 0
        self.owed, self.obs = dict.fromkeys(self.agents, 0), np.zeros(1, np.float32)

    @property
    def agent_selection(self):
        return self.order[self.turn] if self.turn < len(self.order) else self.agents[0]

    def last(self):
        over = self.turn >= len(self.order)
        self.obs[:] = np.nan if self.fault == "nan" and self.turn == 3 else self.turn + 1
        flags = over and not self.truncate, over and self.truncate
        return self.obs, self.owed[self.agent_selection], *flags, {"turn": self.turn}

    def step(self, action):
        mover = self.agent_selection
        assert (action is None) == (self.turn >= len(self.order))
        if action is None:
            self.agents.remove(mover)
            self.obs[:] = 0
            return
        self.turn += 1
        if self.fault == "raise" and self.turn == 3:
            raise OSError("the board fell")
        self.owed = {agent: 1 if agent == mover else x + 10 * self.turn for agent, x in self.owed.items()}

    def close(self):
        pass
