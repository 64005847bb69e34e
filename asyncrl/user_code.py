"""Importing the files and modules that a user names, and sending what they define to the workers."""

import hashlib
import importlib
import importlib.util
import io
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from asyncrl.errors import RunError, SettingsError

_FILES: dict[str, str] = {}
"""The path of each module that was loaded from one."""


def load(where: str, flag: str = "--env") -> ModuleType:
    try:
        if where.endswith(".py"):
            return _load_file(Path(where).expanduser().resolve(), flag)
        if not all(part.isidentifier() for part in where.split(".")):
            forms = "module:factory or file.py:factory" if flag == "--env" else "package.module or path/to/file.py"
            raise SettingsError(f"{where!r} is neither a module nor a .py file. Use {forms}.")
        return importlib.import_module(where)
    except SettingsError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            form = "path/to/file.py" + ":factory" * (flag == "--env")
            raise SettingsError(f"There is no module {where!r}. Install it, or use {form}.") from None
        raise RunError(f"Importing {where} failed:\n{traceback.format_exc()}") from error


def seal(value: Any) -> bytes:
    """For `unseal` in a worker, which loads a user's file only if the value needs it."""
    return pickle.dumps((_FILES, cloudpickle.dumps(value)))


def unseal(sealed: bytes | memoryview) -> Any:
    files, data = pickle.loads(sealed)

    class Loading(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in files:
                load(files[module])
            return super().find_class(module, name)

    return Loading(io.BytesIO(data)).load()


def _load_file(path: Path, flag: str) -> ModuleType:
    name = f"_asyncrl_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        if not path.is_file():
            raise SettingsError(f"There is no file {path}. Check the path in {flag}.")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(path.parent))  # the file may import its neighbours
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        _FILES[name] = str(path)
    return sys.modules[name]
