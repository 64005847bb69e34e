"""Takes out of a run's settings whatever belongs to its owner: paths, URLs, credentials and account names."""

import json
import os
import re
from pathlib import Path
from typing import Any

from asyncrl.config.fields import defaults
from asyncrl.config.plain_values import decode, encode
from asyncrl.config.settings import Config
from asyncrl.runs.hub import REMOVED
from asyncrl.runs.record import Record

_RESET = (
    *("train_dir", "experiment", "variant", "init_from", "teacher", "eval_opponent"),
    *("with_wandb", "wandb_project", "wandb_user", "wandb_group", "wandb_tags"),
)
_SECRET_NAME = re.compile(
    r"token|secret|passw|credential|cookie|auth(?!or\b)|^key$|(api|access|private|licen[cs]e)[_-]?key", re.IGNORECASE
)
_PATH_OR_URL = re.compile(r"(?<![\w.])(~\w*|\.{0,2})/[\w.]|://|\w\\\w|:\\")
_TOKEN = re.compile(r"\bhf_\w{20,}|\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{32,}")


def public_record(record: Record) -> tuple[Record, list[str]]:
    """The record as it is uploaded, and the names of the keyword arguments that were removed from it."""
    base, removed = json.loads(json.dumps({name: defaults(Config)[name] for name in _RESET})), list[str]()
    public = record | {name: base[name] for name in _RESET if name in record}
    public["auto"] = [*dict.fromkeys([*record["auto"], *(name for name in _RESET if name in record)])]
    public |= {"env": without_folder(record["env"]), "run_id": None}
    if plugin := record.get("plugin"):
        public["plugin"] = without_folder(plugin)
    if wrappers := record.get("env_wrappers"):
        public["env_wrappers"] = [_public_wrapper(wrapper, removed) for wrapper in wrappers]
    for name in record:
        if name.endswith("_kwargs"):
            public[name] = encode(_scrub(decode(record[name]), name, removed, is_secret=False))
    return public, list(dict.fromkeys(removed))


def without_folder(code: str) -> str:
    """`file.py:Name` for `path/to/file.py:Name`. Any other name stays as it is."""
    location = code if code.endswith(".py") else code.rpartition(":")[0]
    return Path(location).name + code.removeprefix(location) if location.endswith(".py") else code


def _public_wrapper(wrapper: str | dict[str, Any], removed: list[str]) -> str | dict[str, Any]:
    if isinstance(wrapper, str):
        return without_folder(wrapper)
    return {without_folder(name): _scrub(kwargs, "env_wrappers", removed, False) for name, kwargs in wrapper.items()}


def _scrub(value: Any, name: str, removed: list[str], is_secret: bool) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scrub(item, name, removed, is_secret) for item in value)
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_private(key)}
        scrubbed = {
            key: _scrub(item, f"{name}.{key}", removed, is_secret or bool(_SECRET_NAME.search(str(key))))
            for key, item in kept.items()
        }
        if len(kept) < len(value):
            removed.append(name)
            scrubbed[REMOVED] = REMOVED
        return scrubbed
    if isinstance(value, str) and value and (is_secret or _is_private(value)):
        removed.append(name)
        return REMOVED
    return value


def _is_private(text: Any) -> bool:
    if not isinstance(text, str):
        return False
    names_a_file = "/" in text.strip("/") and (os.path.lexists(text) or re.search(r"\.[A-Za-z]\w*$", text))
    return bool(names_a_file or _PATH_OR_URL.search(text) or _TOKEN.search(text))
