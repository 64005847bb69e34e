"""What every command does around its own work: flags, help, messages and exit status."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from asyncrl.cli.flags import format_help, refuse_unknown, split_arguments
from asyncrl.core.errors import RunError, SettingsError, Stopped, UntrustedEnvError
from asyncrl.system.descriptors import fill_standard_streams

_REQUIRED_ARGUMENTS = {
    "RUN": "a run's folder",
    "FILE": "a sweep file",
    "RUN_OR_DIR...": "runs, or folders that hold them",
}


@dataclass(frozen=True)
class Command:
    name: str
    about: str
    groups: Sequence[type]
    action: Callable[..., None]
    """Called with the positional arguments, if any, and then the flags as text."""
    takes: Literal["", "RUN", "[RUN]", "FILE", "RUN_OR_DIR..."] = ""

    def main(self, arguments: Sequence[str] | None = None) -> int:
        fill_standard_streams()
        arguments = sys.argv[1:] if arguments is None else arguments
        usage = f"asyncrl {self.name} {self.takes}".rstrip()
        if self.groups:
            usage += " [flags]"
        if "--help" in arguments or "-h" in arguments:
            print(format_help(usage, self.about, self.groups))
            return 0
        if str(Path.cwd()) not in sys.path:  # as `python -m` has it, so that `--env module:factory` finds the same
            sys.path.append(str(Path.cwd()))
        signal.signal(signal.SIGTERM, _terminate)
        try:
            positionals, flags = split_arguments(arguments, self.groups)
            max_count, variadic = 1 if self.takes else 0, self.takes.endswith("...")
            if len(positionals) > max_count and not variadic:
                raise SettingsError(
                    f"Unexpected {positionals[max_count]!r}. Flags look like --name value. Usage: {usage}"
                )
            if not positionals and self.takes in _REQUIRED_ARGUMENTS:
                raise SettingsError(f"Name {_REQUIRED_ARGUMENTS[self.takes]}. Usage: {usage}")
            refuse_unknown(flags, self.groups)
            self.action(*([positionals] if variadic or self.takes == "[RUN]" else positionals), flags)
        except UntrustedEnvError as error:
            command = shlex.join(["asyncrl", self.name, *arguments, "--env", error.env])
            print(f"asyncrl {self.name}: {error.cause} If you trust it, run:\n  {command}", file=sys.stderr)
            return 2
        except (SettingsError, RunError) as error:
            print(f"asyncrl {self.name}: {error}", file=sys.stderr)
            return 2 if isinstance(error, SettingsError) else 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            _flush_or_drop_output()
        return 0


def _flush_or_drop_output() -> None:
    """Flush stdout, or discard it if that fails. Python would otherwise retry at exit, and exit with status 120."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _terminate(number: int, _: Any) -> None:
    raise Stopped(number)
