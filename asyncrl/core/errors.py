"""The errors that users see, and helpers that format their messages."""

import difflib
import importlib.util
import re
from collections.abc import Iterable, Sequence

_MAX_EDITS = 2  # a name that differs by more is not a typo, however long it is


class SettingsError(ValueError):
    """Bad settings or input. The message names the cause and the fix. Commands exit with status 2."""


class UntrustedEnvError(SettingsError):
    """A run's env is custom code. Run files are untrusted, so the user must name that code for it to be imported."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.cause = f"This run's env is custom code ({name}), which runs only if you name it."
        importable = not name.startswith("__main__:") and "<" not in name
        self.env = name if importable else "path/to/file.py:factory"

    def __str__(self) -> str:
        return f"{self.cause} Pass env={self.env!r}, or the factory itself."


class RunError(RuntimeError):
    """The run failed. The message holds the cause, with its traceback. Commands exit with status 1."""


class Stopped(SystemExit):
    """A signal other than Ctrl-C ended the program, after it saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def nearest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """' Did you mean X?' if `name` is a known one with a typo or without its version, and otherwise ''."""
    by_lower, name = {candidate.lower(): candidate for candidate in known}, name.lower()
    matches = sorted((x for x in by_lower if re.fullmatch(rf"{re.escape(name)}-v\d+", x)), reverse=True)
    matches += [
        x for x in difflib.get_close_matches(name, by_lower, cutoff=0.8) if _edit_distance(name, x) <= _MAX_EDITS
    ]
    return f" Did you mean {prefix}{by_lower[matches[0]]}?" if matches else ""


def _edit_distance(a: str, b: str) -> int:
    opcodes = difflib.SequenceMatcher(None, a, b).get_opcodes()
    return sum(max(a_end - a_start, b_end - b_start) for op, a_start, a_end, b_start, b_end in opcodes if op != "equal")


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    """'a, b and c'."""
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def require_extra(module: str, extra: str, feature: str) -> None:
    if not importlib.util.find_spec(module):
        raise SettingsError(f"{feature} needs a package: pip install {module}, or asyncrl's extra `{extra}`.")


def refuse(problems: list[str]) -> None:
    """Raise one error that lists every problem, if there are any."""
    if len(problems) == 1:
        raise SettingsError(problems[0])
    if problems:
        raise SettingsError("\n- ".join([f"{len(problems)} problems:", *problems]))
