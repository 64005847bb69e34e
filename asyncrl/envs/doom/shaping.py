"""A match player's measurements and shaped reward, from its game variables (Petrenko et al. 2020)."""

from collections.abc import Mapping

import numpy as np

HOLDING_STEPS = 5
_SLOTS = range(8)
_WORTH = np.array([1, 1, 1, 5, 5, 5, 10, 10])
_SHAPED = ("frag", "death", "hit", "damage", "health", "armor", *["weapon"] * 8, *["ammo"] * 8)
_UNITS = np.concatenate((np.ones(6), _WORTH, _WORTH))
_LARGEST_RISE = np.array([np.inf, np.inf, 5, 200, *[np.inf] * 18])
MATCH_VARIABLES = (
    *("FRAGCOUNT", "DEATHCOUNT", "HITCOUNT", "DAMAGECOUNT", "HEALTH", "ARMOR"),
    *(f"{kind}{slot}" for kind in ("WEAPON", "AMMO") for slot in _SLOTS),
    *("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "ATTACK_READY", "PLAYER_COUNT", "DEAD"),
)
_HEALTH, _ARMOR, _WEAPONS, _AMMO = 4, 5, slice(6, 14), slice(14, 22)
_SELECTED, _LOADED, _READY, _PLAYERS, _DEAD = range(22, 27)


def match_shaping(duel: bool) -> dict[str, float]:
    """The reward for each unit by which a variable rises or falls. Better weapons count for 5 or 10 units.

    `holding` is paid for each step with any loaded weapon that has been held for a while.
    """
    pairs = {"frag": (1, -1.5), "death": (-0.75, 0), "hit": (0.01, 0), "damage": (0.003, 0), "health": (0.005, -0.003)}
    pairs |= {"armor": (0.005, -0.001), "weapon": (0.02, -0.01), "ammo": (0.0002, -0.0001)}
    if duel:
        pairs |= {"frag": (1, -0.001), "death": (-1, 0), "hit": (0, 0), "damage": (0.01, 0), "health": (0.01, -0.01)}
    named = {
        f"{name}_{way}": float(x) for name, both in pairs.items() for way, x in zip(("rise", "fall"), both, strict=True)
    }
    return {name: x for name, x in named.items() if x} | {"holding": 0.002}


class Fighter:
    def __init__(self, variables: np.ndarray) -> None:
        self._now, self._held_for = self._read(variables), 0
        self._frags_at_start = self._now[0]

    @property
    def frags(self) -> float:
        return float(self._now[0] - self._frags_at_start)

    def reward(self, variables: np.ndarray, shaping: Mapping[str, float]) -> float:
        """For the step that led to these. Being given health and a pistol on respawning earns nothing."""
        before, now = self._now, self._read(variables)
        self._now, self._held_for = now, self._held_for + 1 if now[_SELECTED] == before[_SELECTED] else 1
        changes = np.minimum((now - before)[: len(_SHAPED)], _LARGEST_RISE) * _UNITS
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
        x = self._now
        own = x[_SELECTED], min(x[_LOADED] / 15, 5), x[_HEALTH] / 30, x[_ARMOR] / 30, 0, x[_READY], x[_PLAYERS] / 5
        return np.concatenate((own, x[_WEAPONS], np.minimum(x[_AMMO] / 15, 5)), dtype=np.float32)

    def _read(self, variables: np.ndarray) -> np.ndarray:
        return np.concatenate((variables[:1], np.maximum(variables[1:], 0)))
