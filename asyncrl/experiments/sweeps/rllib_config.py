"""Typed access to the `config` section of an RLlib file, which tracks the keys that have not been used."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from asyncrl.config.context import Settings
from asyncrl.config.fields import BOOLEANS, coerce, parse_float, parse_int
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError

T = TypeVar("T")

_PREFIXES = {
    "model": "model.",
    "model_config": "model.",
    "exploration_config": "exploration_config.",
    "replay_buffer_config": "",
}
_NEW_STACK_KEYS = (
    *("train_batch_size_per_learner", "num_learners", "num_gpus_per_learner", "model_config"),
    *("circular_buffer_num_batches", "circular_buffer_iterations_per_batch"),
)


def flatten(section: Any, name: str) -> Settings:
    """A section's values, with those of RLlib's known subsections under dotted names."""
    if not isinstance(section or {}, dict):
        raise SettingsError(f"{name} must hold names and values.")
    flat: Settings = {}
    for key, value in (section or {}).items():
        if key in _PREFIXES:
            flat |= {_PREFIXES[key] + inner: x for inner, x in flatten(value, key).items()}
        else:
            flat[str(key)] = value
    return flat


class RllibConfig:
    """Reading a key removes it from `remaining`."""

    def __init__(self, section: Any) -> None:
        values = flatten(section, "config")
        if values.get("grad_clip", 0) is None:  # this null means off, while other nulls mean the default
            values["grad_clip"] = 0
        self.remaining = {key: value for key, value in values.items() if value not in (None, "auto")}
        self.inactive: list[str] = []
        """Keys that depend on a feature which is off, such as sigma0 without noisy."""
        has_new_keys = any(key in (section or {}) for key in _NEW_STACK_KEYS)
        self.new_stack = self.flag("enable_rl_module_and_learner", self.flag("_enable_new_api_stack", has_new_keys))
        """Whether the config is written for RLlib's new API stack."""

    def __contains__(self, key: str) -> bool:
        return key in self.remaining

    def take(self, key: str, default: Any = None) -> Any:
        return self.remaining.pop(key, default)

    def renamed(self, names: Mapping[str, str], active: bool = True) -> Settings:
        """Typed settings for the keys that are present. `names` maps RLlib's names to asyncrl's."""
        found = [key for key in names if key in self]
        values = {names[key]: self.take(key) for key in found}
        if not active:
            self.inactive += found
            return {}
        return coerce(Config, values)

    def number(self, key: str, default: float) -> float:
        return self._parsed(key, parse_float) if key in self else default

    def flag(self, key: str, default: bool) -> bool:
        return self._parsed(key, _parse_flag) if key in self else default

    def count(self, *keys: str) -> int | None:
        """The last of several names for one count. RLlib's 0 workers or learners mean one, in the main process."""
        found = [max(self._parsed(key, parse_int), 1) for key in keys if key in self]
        return found[-1] if found else None

    def is_list(self, key: str) -> bool:
        return isinstance(self.remaining.get(key), list)

    def schedule(self, key: str) -> list[tuple[int, float]]:
        """[step, value] pairs. A number is a schedule of one pair."""
        return self._parsed(key, _parse_schedule)

    def interval(self, key: str) -> tuple[int, int]:
        return self._parsed(key, _parse_interval)

    def _parsed(self, key: str, parse: Callable[[Any], T]) -> T:
        value = self.take(key)
        try:
            return parse(value)
        except ValueError as error:
            raise SettingsError(f"{key}: {value!r} {error}") from None


def _parse_flag(value: Any) -> bool:
    if (word := str(value).lower()) not in BOOLEANS:
        raise ValueError("must be true or false.")
    return BOOLEANS[word]


def _parse_schedule(value: Any) -> list[tuple[int, float]]:
    points = value if isinstance(value, list) else [[0, value]]
    if not (points and all(isinstance(point, list) and len(point) == 2 for point in points)):
        raise ValueError("must be a number or [step, value] pairs, such as [[0, 1.0], [10000, 0.05]].")
    return [(parse_int(step), parse_float(x)) for step, x in points]


def _parse_interval(value: Any) -> tuple[int, int]:
    if len(value) != 2:
        raise ValueError("must be a number or a range, such as [2, 5].")
    return parse_int(value[0]), parse_int(value[1])
