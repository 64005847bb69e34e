"""The settings that a user gave, and where they came from."""

from collections.abc import Iterable, Mapping
from typing import Any

from asyncrl.config.fields import AUTO


class Given(dict[str, Any]):
    """Typed settings. A plain mapping counts as one in which the user chose every value.

    `recorded` names those that came from a run's config.json, which lists every setting whether it is read or not.
    Unless `strict`, a setting that the run does not read is left out, and the caller decides what to say.
    """

    def __init__(self, settings: Mapping[str, Any], recorded: Iterable[str] = (), strict: bool = True) -> None:
        super().__init__(settings)
        self.recorded, self.strict = frozenset(recorded), strict

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Given":
        return settings if isinstance(settings, Given) else cls(settings)

    def changed(self, changes: Mapping[str, Any]) -> "Given":
        return Given({**self, **changes}, self.recorded - changes.keys(), self.strict)

    def without(self, names: Iterable[str]) -> "Given":
        gone = set(names)
        return Given({name: x for name, x in self.items() if name not in gone}, self.recorded - gone, self.strict)

    def by_hand(self) -> dict[str, Any]:
        """Those that the user wrote, as a flag, a keyword or an entry of their own file."""
        return {name: value for name, value in self.items() if value is not AUTO and name not in self.recorded}
