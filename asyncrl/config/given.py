"""The settings that a user gave, and where they came from."""

from collections.abc import Iterable, Mapping
from typing import Any

from asyncrl.config.fields import AUTO


class Given(dict[str, Any]):
    """Typed settings. A plain mapping counts as one in which the user gave every value as a flag.

    `from_file` names the settings from a settings file. `recorded` names those from a run's config.json, which lists
    every setting, used or not, and `was_auto` those of them that the file lists as automatic. Unless `strict`, an
    unused setting is dropped without an error, and the caller decides what to report.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        recorded: Iterable[str] = (),
        strict: bool = True,
        from_file: Iterable[str] = (),
        was_auto: Iterable[str] = (),
    ) -> None:
        super().__init__(settings)
        self.recorded, self.strict, self.from_file = frozenset(recorded), strict, frozenset(from_file)
        self.was_auto = self.recorded.intersection(was_auto)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Given":
        return settings if isinstance(settings, Given) else cls(settings)

    def changed(self, changes: Mapping[str, Any]) -> "Given":
        return Given({**self, **changes}, self.recorded - changes.keys(), self.strict, self.from_file, self.was_auto)

    def without(self, names: Iterable[str]) -> "Given":
        removed = set(names)
        settings = {name: value for name, value in self.items() if name not in removed}
        return Given(settings, self.recorded - removed, self.strict, self.from_file, self.was_auto)

    def explicit(self) -> dict[str, Any]:
        """The settings that the user wrote, as a flag, a keyword or an entry of their own file."""
        return {name: value for name, value in self.items() if value is not AUTO and name not in self.recorded}
