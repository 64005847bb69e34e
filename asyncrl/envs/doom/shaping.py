"""A match player's measurements and shaped reward, from its game variables (Petrenko et al. 2020)."""

from collections.abc import Mapping

import numpy as np

HOLDING_STEPS = 5
_SLOTS = range(8)
_WEAPON_WEIGHTS = np.array([1, 1, 1, 5, 5, 5, 10, 10])
_SHAPED = ("frag", "death", "hit", "damage", "health", "armor", *["weapon"] * 8, *["ammo"] * 8)
_UNITS = np.concatenate((np.ones(6), _WEAPON_WEIGHTS, _WEAPON_WEIGHTS))
_MAX_RISE = np.array([np.inf, np.inf, 5, 200, *[np.inf] * 18])
MATCH_VARIABLES = (
    *("FRAGCOUNT", "DEATHCOUNT", "HITCOUNT", "DAMAGECOUNT", "HEALTH", "ARMOR"),
    *(f"{prefix}{slot}" for prefix in ("WEAPON", "AMMO") for slot in _SLOTS),
    *("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "ATTACK_READY", "PLAYER_COUNT", "DEAD"),
)
_HEALTH, _ARMOR, _WEAPONS, _AMMO = 4, 5, slice(6, 14), slice(14, 22)
_SELECTED, _LOADED, _READY, _PLAYERS, _DEAD = range(22, 27)


def match_shaping(duel: bool) -> dict[str, float]:
    """The reward for each unit by which a variable rises or falls. Better weapons count for 5 or 10 units.

    `holding` is the reward per step once the same loaded weapon has been held for `HOLDING_STEPS` steps.
    """
    pairs = {"frag": (1, -1.5), "death": (-0.75, 0), "hit": (0.01, 0), "damage": (0.003, 0), "health": (0.005, -0.003)}
    pairs |= {"armor": (0.005, -0.001), "weapon": (0.02, -0.01), "ammo": (0.0002, -0.0001)}
    if duel:
        pairs |= {"frag": (1, -0.001), "death": (-1, 0), "hit": (0, 0), "damage": (0.01, 0), "health": (0.01, -0.01)}
    named = {
        f"{name}_{direction}": float(x)
        for name, pair in pairs.items()
        for direction, x in zip(("rise", "fall"), pair, strict=True)
    }
    return {name: x for name, x in named.items() if x} | {"holding": 0.002}


class PlayerState:
    def __init__(self, variables: np.ndarray) -> None:
        self._variables, self._held_for = self._read(variables), 0
        self._frags_at_start = self._variables[0]

    @property
    def frags(self) -> float:
        return float(self._variables[0] - self._frags_at_start)

    def reward(self, variables: np.ndarray, shaping: Mapping[str, float]) -> float:
        """The reward for the step that led to `variables`. The health and pistol given on respawning earn nothing."""
        before, now = self._variables, self._read(variables)
        self._variables, self._held_for = now, self._held_for + 1 if now[_SELECTED] == before[_SELECTED] else 1
        changes = np.minimum((now - before)[: len(_SHAPED)], _MAX_RISE) * _UNITS
        if before[_DEAD] and not now[_DEAD]:
            changes[_HEALTH:] = 0
        reward = sum(
            abs(changes[i]) * shaping.get(f"{_SHAPED[i]}_{'rise' if changes[i] > 0 else 'fall'}", 0.0)
            for i in np.flatnonzero(changes)
        )
        if self._held_for >= HOLDING_STEPS and now[_LOADED] > 0 and not now[_DEAD]:
            reward += shaping["holding"]
        return float(reward)

    def measurements(self) -> np.ndarray:
        x = self._variables
        scalars = x[_SELECTED], min(x[_LOADED] / 15, 5), x[_HEALTH] / 30, x[_ARMOR] / 30, 0, x[_READY], x[_PLAYERS] / 5
        return np.concatenate((scalars, x[_WEAPONS], np.minimum(x[_AMMO] / 15, 5)), dtype=np.float32)

    def _read(self, variables: np.ndarray) -> np.ndarray:
        return np.concatenate((variables[:1], np.maximum(variables[1:], 0)))
