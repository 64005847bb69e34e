"""What a battle map can put in `info` to guide a learner. None of it changes the game or what the policy sees."""

from typing import Any

import vizdoom

from asyncrl.envs.doom import bonuses, labels

SHAPES: dict[str, tuple[int, ...]] = {"surroundings": (labels.SIZE,), "travel": (), "aim": ()}
_POSE = (vizdoom.GameVariable.POSITION_X, vizdoom.GameVariable.POSITION_Y, vizdoom.GameVariable.ANGLE)


class Guidance:
    """Each entry is made only if it is asked for, since the engine is slower with its labels and its depth buffer."""

    def __init__(self, surroundings: bool, travel: bool, aim: bool) -> None:
        self._surroundings, self._travel, self._aim = surroundings, travel, aim

    def configure(self, game: vizdoom.DoomGame) -> None:
        game.set_labels_buffer_enabled(self._surroundings or self._aim)
        game.set_depth_buffer_enabled(self._surroundings)

    def info(self, game: vizdoom.DoomGame, state: vizdoom.GameState, armed: bool, first: bool) -> dict[str, Any]:
        """The labels of this frame, and the bonuses of the step that led to it. Call it once for each frame."""
        info: dict[str, Any] = {"surroundings": labels.surroundings(state)} if self._surroundings else {}
        if not (self._travel or self._aim):
            return info
        x, y, angle = map(game.get_game_variable, _POSE)
        if first:
            self._path, self._angle = bonuses.Travel(complex(x, y)), angle
            self._bearing: float | None = None
        if self._travel:
            info["travel"] = self._path.step(complex(x, y), angle)
        if self._aim:
            info["aim"] = 0.0 if self._bearing is None else bonuses.aim(self._bearing, angle - self._angle)
            self._angle, self._bearing = angle, bonuses.imp_bearing(state.labels or ()) if armed else None
        return info
