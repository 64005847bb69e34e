"""Takes out of a run's settings whatever belongs to its owner: paths, URLs, credentials and account names."""

import json
import os
import re
from collections.abc import Collection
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
_SECRET_NAME = re.compile(r"secret|passw|passphrase|pwd|^pass$|credential|cookie", re.IGNORECASE)
_NAME_OF_PRIVATE_TEXT = re.compile(
    r"token(?!i[sz])|auth(?!or\b)|^key$|(api|access|aws|private|licen[cs]e)[_-]?key"
    r"|(^|[_-])(dir|directory|folder|path|file|host|url|uri|address|user|username)s?$",
    re.IGNORECASE,
)
_MENTION_OF_SECRET = re.compile(r"passw|secret|token[=: ]", re.IGNORECASE)
_PRIVATE_TEXT = re.compile(
    "|".join(
        (
            r"(?<![\w.])(~\w*|\.{0,2})/[\w.]|\w\\\w|:\\|\$[{\w]",  # a path from the root, a home or a variable
            r"\w/\S*(/|\.\w*[A-Za-z]\w*$)",  # a relative path, as opposed to a name such as ALE/Pong-v5
            r"://|\w@\w|\.\w+:\d+\b",  # a URL, an account or a host
            r"\bhf_\w{20,}|\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{32,}",  # a credential
            r"(?i:(passw|secret|token)\w*[=: ])",  # one after its name
        )
    )
)


def public_record(record: Record, keep: Collection[str] = ()) -> tuple[Record, list[str]]:
    """The record as it is uploaded, and the names of the keyword arguments that were removed. `keep` has such names."""
    scrubber, reset = _Scrubber(keep), [name for name in _RESET if name in record]
    public = record | json.loads(json.dumps({name: defaults(Config)[name] for name in reset}))
    public |= {"env": without_folder(record["env"]), "run_id": None, "auto": [*dict.fromkeys(record["auto"] + reset)]}
    if plugin := record.get("plugin"):
        public["plugin"] = without_folder(plugin)
    if wrappers := record.get("env_wrappers"):
        public["env_wrappers"] = [*map(scrubber.wrapper, wrappers)]
    for name in record:
        if name.endswith("_kwargs"):
            public[name] = encode(scrubber.value(decode(record[name]), (name,)))
    return public, list(dict.fromkeys(scrubber.removed))


def without_folder(code: str) -> str:
    """`file.py:Name` for `path/to/file.py:Name`. Any other name stays as it is."""
    location = code if code.endswith(".py") else code.rpartition(":")[0]
    return Path(location).name + code.removeprefix(location) if location.endswith(".py") else code


class _Scrubber:
    def __init__(self, keep: Collection[str]) -> None:
        self._keep, self.removed = keep, list[str]()

    def wrapper(self, entry: str | dict[str, Any]) -> str | dict[str, Any]:
        if isinstance(entry, str):
            return without_folder(entry)
        return {without_folder(name): self.value(kwargs, ("env_wrappers",)) for name, kwargs in entry.items()}

    def value(self, value: Any, keys: tuple[str, ...]) -> Any:
        if (name := ".".join(keys)) in self._keep:
            return value
        if isinstance(value, list | tuple):
            return type(value)(self.value(item, keys) for item in value)
        if isinstance(value, dict):
            kept = {key: self.value(x, (*keys, str(key))) for key, x in value.items() if not _is_private_text(str(key))}
            if len(kept) == len(value):
                return kept
            self.removed.append(name)
            return kept | {REMOVED: REMOVED}
        if not _is_private(value, keys[1:]):
            return value
        self.removed.append(name)
        return REMOVED


def _is_private(value: Any, keys: tuple[str, ...]) -> bool:
    if value is None or value == "" or isinstance(value, bool):
        return False
    if any(map(_SECRET_NAME.search, keys)):
        return True
    if not isinstance(value, str):
        return False
    return bool(
        any(map(_NAME_OF_PRIVATE_TEXT.search, keys)) or _MENTION_OF_SECRET.search(value) or _is_private_text(value)
    )


def _is_private_text(text: str) -> bool:
    exists_here = "/" in text.strip("/") and os.path.lexists(text)
    return exists_here or bool(_PRIVATE_TEXT.search(text))
