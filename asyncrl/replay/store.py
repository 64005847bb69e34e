"""The rings of rows.

Rows are numbered from the start of an env's stream, and row `r` lies at `r % ring`. A row never changes between being
written and being overwritten.
"""

import threading
from collections.abc import Mapping

import numpy as np

from asyncrl.core.errors import RunError
from asyncrl.core.trajectory import STATE
from asyncrl.replay.layout import Layout

_BLANK = -(2**14)  # in place of a distance back; it stays negative for as long as it is in a stack


class Store:
    """Env `e` holds rows `begin[e]` up to `end[e]`. Hold `lock` to read them from another thread than `add`'s."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.lock = layout, threading.Lock()
        self.rings = {
            name: np.zeros((layout.envs, layout.ring, *c.shape), c.dtype) for name, c in layout.stored.items()
        }
        self.states = np.zeros((layout.envs, layout.ring // layout.rollout, layout.state_size), np.float32)
        self.begin = np.zeros(layout.envs, np.int64)
        # A stream starts with invalid rows to burn in on, so that its first real ones train too.
        self.end = self.begin + -(-layout.burn_in // layout.rollout) * layout.rollout
        for name, value in layout.padding.items():
            self.rings[name][:, : self.end[0]] = value

    def add(self, envs: np.ndarray, trajectory: Mapping[str, np.ndarray]) -> None:
        """Append all but the last row, which comes again as the next trajectory's first."""
        layout = self.layout
        rows = {name: trajectory[name][:-1] for name in layout.fields}
        if layout.stacked:
            stacks = rows[layout.stacked]
            rows |= {layout.stacked: stacks[:, :, -1], "frames_back": self._trace(envs, stacks, rows["first"])}
        blocks = self.end[envs] % layout.ring // layout.rollout
        with self.lock:
            for name, ring in self.rings.items():
                ring.reshape(layout.envs, -1, layout.rollout, *ring.shape[2:])[envs, blocks] = rows[name].swapaxes(0, 1)
            if layout.state_size:
                self.states[envs, blocks] = trajectory[STATE]
            self.end[envs] += layout.rollout
            np.maximum(self.begin, self.end - layout.ring, out=self.begin)

    def read(self, names: tuple[str, ...], envs: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Copies of some columns, in the shape to which `envs` and `rows` broadcast. Stacks come whole."""
        places = self._places(envs, rows)
        found = {name: self._take(name, places) for name in names if name != self.layout.stacked}
        if (name := self.layout.stacked) in names:
            back = self._take("frames_back", places)
            found[name] = self._take(name, self._places(envs[..., None], rows[..., None] - back))
            found[name][back < 0] = 0
        return found

    def state_before(self, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.states[envs, rows % self.layout.ring // self.layout.rollout]

    def _places(self, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return envs * self.layout.ring + rows % self.layout.ring

    def _take(self, name: str, places: np.ndarray) -> np.ndarray:
        ring = self.rings[name]
        return ring.reshape(-1, *ring.shape[2:]).take(places, axis=0)

    def _trace(self, envs: np.ndarray, stacks: np.ndarray, first: np.ndarray) -> np.ndarray:
        """For each frame of each stack, how many rows back it was the newest."""
        assert self.layout.stacked
        traced = np.zeros(stacks.shape[:3], np.int16)
        back = self._take("frames_back", self._places(envs, self.end[envs] - 1))
        for t, now in enumerate(traced):
            now[:, :-1] = back[:, 1:] + 1
            for i in np.flatnonzero(first[t]):
                older, newest = stacks[t, i, :-1], stacks[t, i, -1]
                if not older.any():
                    now[i, :-1] = _BLANK
                elif (older == newest).all():
                    now[i] = 0
                elif not np.array_equal(older, (stacks[t - 1, i] if t else self._last_stack(envs[i]))[1:]):
                    raise RunError(  # where it is equal, a life was lost and the game went on
                        "After a reset, the older frames of the env's stack were neither blank nor copies of the "
                        "newest, so the replay cannot store them once. Wrap the env in a plain gymnasium.Wrapper."
                    )
            back = now
        return traced

    def _last_stack(self, env: np.ndarray) -> np.ndarray:
        assert self.layout.stacked
        return self.read((self.layout.stacked,), env[None], self.end[env, None] - 1)[self.layout.stacked][0]
