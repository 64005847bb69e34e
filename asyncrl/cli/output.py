"""A command's result, as text or as JSON."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from asyncrl.cli.flags import take_flags
from asyncrl.config.fields import setting


@dataclass(frozen=True)
class OutputFlags:
    """Output"""

    json: bool = setting(False, "Print one JSON object and nothing else. All other output goes to standard error.")


@contextmanager
def output(flags: dict[str, Any], describe: Callable[[Any], str]) -> Iterator[Callable[[Any], None]]:
    """Takes `--json` out of the flags, and gives the function that prints the result."""
    if not take_flags(flags, OutputFlags).json:
        yield lambda result: print(describe(result))
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as real_stdout:
        # Never undone: an env may still print as the program exits, or from a C buffer that is flushed then.
        os.dup2(2, 1)
        yield lambda result: print(json.dumps(result), file=real_stdout)
