"""The package under which a user's .py files are imported.

A module's name encodes its file's path, so any process can import it from the name alone, as pickle does in a worker
and in a process that an env starts.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

__path__: list[str] = []


def module_name(path: Path) -> str:
    return f"{__name__}.{quote(bytes(path)).replace('.', '%2E')}"


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, quoted = name.rpartition(".")
        path = Path(os.fsdecode(unquote_to_bytes(quoted)))
        if package != __name__ or not path.is_absolute():
            return None
        sys.path.append(str(path.parent))  # the file may import its neighbours
        return importlib.util.spec_from_file_location(name, path)


sys.meta_path.append(_Finder())
