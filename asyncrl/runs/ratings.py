"""Elo ratings and win rates, from the games between a run's policies and their past versions."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.runs.format import FORMAT_VERSION, check_version

_INITIAL_RATING, _SCALE, _K = 1000.0, 400.0, 8.0
_WINDOW, _MAX_GAMES_PER_UPDATE = 100, 100
_COUNTS = {1.0: "wins", 0.5: "draws", 0.0: "losses"}


class Ratings:
    """Players are "policy N" and "step N". A past version keeps the rating that the policy had when they first met."""

    def __init__(self, saved: Path | None = None) -> None:
        self._players: dict[str, dict[str, float]] = {}
        self._recent: dict[str, deque[tuple[int, int]]] = defaultdict(deque)
        with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError):
            if saved:
                check_version(contents := json.loads(saved.read_bytes()), saved)
                self._players = contents["players"]

    def add(self, results: Mapping[tuple[str, str, float], int]) -> None:
        """Update the ratings. The games' order is unknown, so each game of a pair counts as the pair's mean result."""
        pairs: dict[tuple[str, str], dict[float, int]] = defaultdict(dict)
        for (a, b, result), count in results.items():
            pairs[a, b][result] = count
        for (a, b), counts in pairs.items():
            first = self._player(a, _INITIAL_RATING)
            second = self._player(b, _INITIAL_RATING if _is_training(b) else first["rating"])
            games = sum(counts.values())
            mean = sum(result * count for result, count in counts.items()) / games
            for _ in range(min(games, _MAX_GAMES_PER_UPDATE)):
                gain = _K * (mean - 1 / (1 + 10 ** ((second["rating"] - first["rating"]) / _SCALE)))
                first["rating"] += gain
                if _is_training(b):
                    second["rating"] -= gain
            self._count(a, counts)
            self._count(b, {1 - result: count for result, count in counts.items()})

    def of_policy(self, policy: int) -> dict[str, float | None]:
        name = f"policy {policy}"
        wins, games = (sum(x[i] for x in self._recent[name]) for i in (0, 1))
        return {"win_rate": wins / games if games else None, "rating": self._players.get(name, {}).get("rating")}

    def contents(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "players": self._players}

    def _player(self, name: str, rating: float) -> dict[str, float]:
        return self._players.setdefault(name, {"rating": rating, **dict.fromkeys(_COUNTS.values(), 0)})

    def _count(self, name: str, counts: Mapping[float, int]) -> None:
        for result, count in counts.items():
            self._players[name][_COUNTS[result]] += count
        if _is_training(name):
            (recent := self._recent[name]).append((counts.get(1.0, 0), sum(counts.values())))
            while sum(games for _, games in recent) - recent[0][1] >= _WINDOW:
                recent.popleft()


def _is_training(name: str) -> bool:
    return name.startswith("policy")
