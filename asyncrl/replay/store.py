"""The replay's storage: one ring buffer of timesteps for each env.

Timesteps are numbered from the start of an env's stream, and timestep `t` is stored at `t % ring`. A timestep never
changes between being written and being overwritten.
"""

import threading
from collections.abc import Mapping

import numpy as np

from asyncrl.core.errors import RunError
from asyncrl.core.trajectory import STATE
from asyncrl.replay.layout import Layout

_BLANK = -(2**14)  # the `frames_back` of a blank frame; it stays negative for as long as it is in a stack


class Store:
    """Env `e` holds timesteps `begin[e]` up to `end[e]`. To read while another thread adds, hold `lock`."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.lock = layout, threading.Lock()
        self.rings = {
            name: np.zeros((layout.envs, layout.ring, *c.shape), c.dtype) for name, c in layout.stored.items()
        }
        self.states = np.zeros((layout.envs, layout.ring // layout.rollout, layout.state_size), np.float32)
        self.begin = np.zeros(layout.envs, np.int64)
        # A stream starts with invalid timesteps to burn in on, so that its first real ones are trained on too.
        self.end = self.begin + -(-layout.burn_in // layout.rollout) * layout.rollout
        for name, value in layout.padding.items():
            self.rings[name][:, : self.end[0]] = value

    def add(self, envs: np.ndarray, trajectory: Mapping[str, np.ndarray]) -> None:
        """Append all but the last timestep, which comes again as the next trajectory's first."""
        layout = self.layout
        fields = {name: trajectory[name][:-1] for name in layout.fields}
        if layout.stacked:
            stacks = fields[layout.stacked]
            fields |= {
                layout.stacked: stacks[:, :, -1],
                "frames_back": self._frames_back(envs, stacks, fields["first"]),
            }
        blocks = self.end[envs] % layout.ring // layout.rollout
        with self.lock:
            for name, ring in self.rings.items():
                by_rollout = ring.reshape(layout.envs, -1, layout.rollout, *ring.shape[2:])
                by_rollout[envs, blocks] = fields[name].swapaxes(0, 1)
            if layout.state_size:
                self.states[envs, blocks] = trajectory[STATE]
            self.end[envs] += layout.rollout
            np.maximum(self.begin, self.end - layout.ring, out=self.begin)

    def read(self, names: tuple[str, ...], envs: np.ndarray, timesteps: np.ndarray) -> dict[str, np.ndarray]:
        """Copy some fields, in the shape to which `envs` and `timesteps` broadcast. Frame stacks are rebuilt."""
        indices = self._flat_indices(envs, timesteps)
        found = {name: self._take(name, indices) for name in names if name != self.layout.stacked}
        if (name := self.layout.stacked) in names:
            back = self._take("frames_back", indices)
            found[name] = self._take(name, self._flat_indices(envs[..., None], timesteps[..., None] - back))
            found[name][back < 0] = 0
        return found

    def state_before(self, envs: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        return self.states[envs, timesteps % self.layout.ring // self.layout.rollout]

    def _flat_indices(self, envs: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        return envs * self.layout.ring + timesteps % self.layout.ring

    def _take(self, name: str, indices: np.ndarray) -> np.ndarray:
        ring = self.rings[name]
        return ring.reshape(-1, *ring.shape[2:]).take(indices, axis=0)

    def _frames_back(self, envs: np.ndarray, stacks: np.ndarray, first: np.ndarray) -> np.ndarray:
        """For each frame of each stack, how many timesteps back it was the newest."""
        assert self.layout.stacked
        result = np.zeros(stacks.shape[:3], np.int16)
        back = self._take("frames_back", self._flat_indices(envs, self.end[envs] - 1))
        for t, current in enumerate(result):
            current[:, :-1] = back[:, 1:] + 1
            for i in np.flatnonzero(first[t]):
                older, newest = stacks[t, i, :-1], stacks[t, i, -1]
                if not older.any():
                    current[i, :-1] = _BLANK
                elif (older == newest).all():
                    current[i] = 0
                elif not np.array_equal(older, (stacks[t - 1, i] if t else self._last_stack(envs[i]))[1:]):
                    raise RunError(  # a stack may continue, as when an Atari game goes on after a lost life
                        "After a reset, the older frames of the env's stack were neither blank nor copies of the "
                        "newest, so the replay cannot store them once. Wrap the env in a plain gymnasium.Wrapper."
                    )
            back = current
        return result

    def _last_stack(self, env: np.ndarray) -> np.ndarray:
        assert self.layout.stacked
        return self.read((self.layout.stacked,), env[None], self.end[env, None] - 1)[self.layout.stacked][0]
