"""Rewards for two habits of a good player on the battle maps, which kills alone are slow to teach.

With only kills to go by, an agent settles on spinning in one room, often backwards, and shoots what comes by.
Positions are complex numbers, and angles are in degrees, anticlockwise.
"""

import cmath
import math
from collections.abc import Iterable

import vizdoom

from asyncrl.envs.doom.labels import IMP, WIDTH

_TRAVEL_REWARD, _RUNNING_STEP = 0.25, 67.0  # the map units that a running player covers in a step
_MEMORY_STEPS = 24
_AIM_REWARD, _HALF_VIEW = 0.5, 45.0


class Travel:
    """Pays for moving forwards and away from where the player has lately been. Moving backwards costs."""

    def __init__(self, start: complex) -> None:
        self._position = self._recent_mean = start

    def step(self, position: complex, angle: float) -> float:
        forwards = ((position - self._position) * cmath.rect(1, -math.radians(angle))).real
        away = abs(position - self._recent_mean) - abs(self._position - self._recent_mean)
        self._position = position
        self._recent_mean += (position - self._recent_mean) / _MEMORY_STEPS
        return _TRAVEL_REWARD * min(forwards, max(away, 0.0)) / _RUNNING_STEP


def imp_bearing(things: Iterable[vizdoom.Label]) -> float | None:
    """The angle from the crosshair to the imp that looks tallest, if one is in view."""
    imp = max((thing for thing in things if thing.object_name == IMP), key=lambda thing: thing.height, default=None)
    return None if imp is None else math.degrees(math.atan(1 - (2 * imp.x + imp.width) / WIDTH))


def aim(bearing: float, turn: float) -> float:
    """Pays for the part of a bearing that a turn removes. Turning away costs as much, and staring earns nothing."""
    return _AIM_REWARD * (abs(bearing) - abs(bearing - math.remainder(turn, 360))) / _HALF_VIEW
