"""Importing the files and modules that a user names."""

import filecmp
import importlib
import traceback
from pathlib import Path
from types import ModuleType

from asyncrl.core.errors import RunError, SettingsError, Stopped
from asyncrl.core.user_files import module_name
from asyncrl.core.user_threads import in_background


def load(location: str, flag: str = "--env") -> ModuleType:
    name = location
    if location.endswith(".py"):
        path = Path(location).expanduser().resolve()
        if not path.is_file():
            raise SettingsError(f"There is no file {path}. Check the path in {flag}.")
        name = module_name(path)
    elif not all(part.isidentifier() for part in location.split(".")):
        forms = "module:factory or file.py:factory" if flag == "--env" else "package.module or path/to/file.py"
        raise SettingsError(f"{location!r} is neither a module nor a .py file. Use {forms}.")
    try:
        with in_background():
            return importlib.import_module(name)
    except (SettingsError, Stopped):
        raise
    except SystemExit as error:
        raise SettingsError(describe_exit(f"Importing {location}", error)) from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            form = "path/to/file.py:factory" if flag == "--env" else "path/to/file.py"
            raise SettingsError(f"There is no module {location!r}. Install it, or use {form}.") from None
        raise RunError(f"Importing {location} failed:\n{traceback.format_exc()}") from error


def same_env(old: str, new: str) -> bool:
    """Whether two names refer to the same env, whose file may have been moved or copied with its project."""
    (old_file, _, old_name), (new_file, _, new_name) = old.rpartition(":"), new.rpartition(":")
    before, now = Path(old_file), Path(new_file)
    if old == new or not old_file.endswith(".py") or (before.name, old_name) != (now.name, new_name):
        return old == new
    try:
        return filecmp.cmp(before, now, shallow=False)
    except OSError:  # the old file no longer exists
        return True


def describe_exit(subject: str, error: SystemExit) -> str:
    """The message for a user's code that tried to end the program."""
    frames = traceback.extract_tb(error.__traceback__)
    caller = next(frame for frame in reversed(frames) if Path(frame.filename).name != "argparse.py")
    cause = f"{subject} ended the program, at {caller.filename}, line {caller.lineno}: {caller.line}"
    if caller is not frames[-1]:
        cause += "\nThat call read asyncrl's flags as its own, and any usage message above is from it."
    return f'{cause}\nPut such code under `if __name__ == "__main__":`, and pass settings with --env_kwargs.'
