"""The ranges and choices of a search, as a sweep file writes them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import parse_float
from asyncrl.config.plain_values import encode
from asyncrl.core.errors import SettingsError

KeyPath = tuple[str, ...]
"""The keys that lead to a value in a sweep file."""

GRID, CHOICE = "grid_search", "choice"
_EXAMPLES = {"uniform": "[0.9, 0.99]", "loguniform": "[1e-4, 1e-2]", CHOICE: "[A, B]", GRID: "[A, B]"}
_KEYWORD_ARGUMENTS = ("env_kwargs", "eval_env_kwargs", "algo_kwargs", "encoder_kwargs", "env_config")
_RESOLUTION_DIGITS = 3


@dataclass(frozen=True)
class Dimension:
    """A searched value. Its coordinate is the number itself, or the index of a choice."""

    path: KeyPath
    kind: str
    values: list[Any]
    """The choices, or the two ends of the range."""
    whole: bool = False
    """Whether the range holds only whole numbers."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def value_at(self, coordinate: float) -> Any:
        return self.values[int(coordinate)] if self.kind == CHOICE else coordinate

    def coordinate_of(self, value: Any) -> float | None:
        """None if the value is not among those searched."""
        if self.kind == CHOICE:
            same = (i for i, x in enumerate(self.values) if x == (list(value) if isinstance(value, tuple) else value))
            return next(same, None)
        return value if isinstance(value, int | float) and self.values[0] <= value <= self.values[1] else None

    def coordinate_at(self, share: float) -> float:
        """That share of the way through the range or the choices. `share` is from 0 to below 1."""
        if self.kind == CHOICE:
            return int(share * len(self.values))
        low, high = self.values[0], self.values[1] + self.whole
        x = low * (high / low) ** share if self.kind == "loguniform" else low + (high - low) * share
        return math.floor(x) if self.whole else self.rounded(x)

    def rounded(self, coordinate: float) -> float:
        """To about a thousandth of the range, or of the number on a log scale, so that people can read it."""
        if self.kind == CHOICE or self.whole:
            return coordinate
        low, high = self.values
        scale = min(high - low, coordinate) if self.kind == "loguniform" else high - low
        return min(max(round(coordinate, _RESOLUTION_DIGITS - math.ceil(math.log10(scale))), low), high)

    def extremes(self) -> list[float]:
        """The coordinates of every choice, or of both ends."""
        return [*range(len(self.values))] if self.kind == CHOICE else self.values


def searched(value: Any, path: KeyPath = ()) -> Iterator[Dimension]:
    """Every range, choice and grid under `value`."""
    if not isinstance(value, dict):
        return
    kind = next((kind for kind in _EXAMPLES if kind in value), None)
    # An env may have an argument of its own that is called `choice` or `uniform`.
    if kind == GRID or (kind and path and path[-1] not in _KEYWORD_ARGUMENTS):
        yield _dimension(path, kind, value)
    else:
        for key, inner in value.items():
            yield from searched(inner, (*path, key))


def substitute(value: Any, point: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    if path in point:
        return point[path]
    return {key: substitute(x, point, (*path, key)) for key, x in value.items()} if isinstance(value, dict) else value


def _dimension(path: KeyPath, kind: str, entry: dict[str, Any]) -> Dimension:
    name, values = path[-1] if path else "gamma", entry[kind]
    example = f"`{name}: {{{kind}: {_EXAMPLES[kind]}}}`"
    if kind in (GRID, CHOICE):
        if not (path and len(entry) == 1 and isinstance(values, list) and values):
            raise SettingsError(f"{kind} stands alone under a setting and lists its values, as in {example}.")
        if kind == CHOICE:
            encode(values)  # they are saved
        return Dimension(path, kind, values)
    try:
        low, high = map(parse_float, values if isinstance(values, list) and len(entry) == 1 else ())
    except ValueError:
        raise SettingsError(f"{kind} stands alone under a setting and has two numbers, as in {example}.") from None
    if low >= high:
        raise SettingsError(f"the range of {name} goes from {low:g} to {high:g}. Put the lower end first.")
    if kind == "loguniform" and low <= 0:
        raise SettingsError(f"the range of {name} starts at {low:g}, which has no logarithm. Start above 0.")
    return Dimension(path, kind, [low, high])
