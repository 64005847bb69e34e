"""One policy group's timesteps in turn-based games, from when they begin until they fill a slot."""

from collections.abc import Mapping

import numpy as np

from asyncrl.core.spaces import MASK, Spaces
from asyncrl.core.trajectory import ENV, STATE, input_fields, step_fields
from asyncrl.envs.batch.step_writer import Timestep


class TurnBuffer:
    """Each agent has its own count of timesteps. The last of them may still lack its action or its result.

    Inference reads and writes the agents whose turn it is in the first rows of a slot's timestep and live state.
    """

    def __init__(self, spaces: Spaces, trajectory: Mapping[str, np.ndarray], agent_indices: range) -> None:
        """`trajectory` gives the fields and their shapes."""
        self._spaces, self._agent_indices = spaces, agent_indices
        self._rollout = len(trajectory["valid"]) - 1
        rows = {name: x if name == STATE else x[0] for name, x in trajectory.items()}
        self._fields = {name: np.zeros((0, *x.shape), x.dtype) for name, x in rows.items()}
        self._inputs = [*input_fields(spaces), STATE]
        from_env = step_fields(spaces).keys() - {"action", "policy_version"}
        self._outputs = [x for x in rows if x not in from_env and x != STATE and not x.startswith("episode_info/")]
        self._timesteps: list[Timestep] = []
        self._state = np.zeros_like(trajectory[STATE])
        """Each agent's recurrent state after its latest turn."""
        self.counts = np.zeros(len(agent_indices), int)
        self.acting: list[int] = []
        """The agents whose turn it is."""
        self._grow()

    @property
    def full(self) -> bool:
        """Whether every agent has a rollout of whole steps, and the timestep after them."""
        return bool(self.counts.min() > self._rollout)

    def latest(self, agent: int) -> Timestep:
        return self._timesteps[self.counts[agent] - 1]

    def append(self, agent: int, first: bool) -> Timestep:
        """Begin an agent's next timestep. It is invalid until it has a result."""
        count = int(self.counts[agent])
        if count == len(self._timesteps):
            self._grow()
        self.counts[agent] = count + 1
        timestep = self._timesteps[count]
        timestep["first"][agent] = first
        timestep[STATE][agent] = self._state[agent]
        if not first:
            previous = self._timesteps[count - 1]
            timestep["prev_action"][agent] = previous["action"][agent]
            timestep["prev_reward"][agent] = previous["reward"][agent]
        return timestep

    def pad(self, agent: int, count: int) -> None:
        """Give an agent that is between episodes invalid timesteps, until it has `count`."""
        while self.counts[agent] < count:
            self.append(agent, first=True)

    def invalid_observations(self, agents: list[int]) -> dict[int, str]:
        """What is wrong with these agents' latest inputs, if anything."""
        if not agents:
            return {}
        names = [leaf.name for leaf in self._spaces.obs_leaves] + [MASK] * self._spaces.masked
        rows = self._latest_rows(agents)
        problems = self._spaces.invalid_observations({name: self._fields[name][rows] for name in names})
        return {agents[i]: problem for i, problem in problems.items()}

    def take_back(self, agent: int) -> None:
        """Remove an agent's latest timestep, whose inputs are unusable."""
        for name, values in self.latest(agent).items():
            if name != ENV:
                values[agent] = 0
        self._blank_inputs(self.latest(agent), agent)
        self.counts[agent] -= 1

    def write_inputs(self, timestep: Timestep) -> None:
        """Copy the acting agents' inputs and state to the first rows of `timestep`."""
        rows, count = self._latest_rows(self.acting), len(self.acting)
        for name in self._inputs:
            timestep[name][:count] = self._fields[name][rows]

    def read_outputs(self, timestep: Timestep) -> np.ndarray:
        """Store what inference wrote for the acting agents, and return their actions."""
        rows, count = self._latest_rows(self.acting), len(self.acting)
        for name in self._outputs:
            self._fields[name][rows] = timestep[name][:count]
        self._state[rows[1]] = timestep[STATE][:count]
        return timestep["action"][:count]

    def move_to(self, trajectory: Mapping[str, np.ndarray]) -> None:
        """Fill a slot. Its last timestep, and any after it, start the next trajectory."""
        rollout, used = self._rollout, int(self.counts.max())
        for name, field in self._fields.items():
            trajectory[name][:] = field[0] if name == STATE else field[: rollout + 1]
            field[: used - rollout] = field[rollout:used]
        self._clear(slice(used - rollout, used))
        self.counts -= rollout

    def _latest_rows(self, agents: list[int]) -> tuple[np.ndarray, np.ndarray]:
        indices = np.array(agents, int)
        return self.counts[indices] - 1, indices

    def _grow(self) -> None:
        old = len(self._timesteps)
        new = max(old + old // 2, self._rollout + 8)
        self._fields = {name: np.resize(x, (new, *x.shape[1:])) for name, x in self._fields.items()}
        self._timesteps = [{name: x[t] for name, x in self._fields.items()} for t in range(new)]
        self._clear(slice(old, new))

    def _clear(self, span: slice) -> None:
        for field in self._fields.values():
            field[span] = 0
        self._fields[ENV][span] = self._agent_indices
        self._blank_inputs(self._fields, span)

    def _blank_inputs(self, fields: Mapping[str, np.ndarray], where: slice | int) -> None:
        for leaf in self._spaces.obs_leaves:
            fields[leaf.name][where] = leaf.start
        if self._spaces.masked:
            fields[MASK][where] = True
