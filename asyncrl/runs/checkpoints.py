"""Checkpoints: tensors and plain values only, so that they load with `weights_only=True` and can run no code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asyncrl.atomic import replacing
from asyncrl.errors import SettingsError
from asyncrl.runs.files import FORMAT_VERSION, check_version

Contents = dict[str, Any]
_PARTS = ("config", "spaces", "model", "learner", "progress")


class Unreadable(SettingsError):
    """The file is damaged, as opposed to whole and of a newer format."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int = 1

    @property
    def best(self) -> Path:
        return self.folder / "best.pt"

    @property
    def candidate(self) -> Path:
        """The weights that are being evaluated."""
        return self.folder / ".candidate"

    def newest_first(self) -> list[Path]:
        names = (re.fullmatch(r"step_(\d+)\.pt", path.name) for path in self.folder.glob("*.pt"))
        return [self.folder / name[0] for name in sorted(filter(None, names), key=lambda name: -int(name[1]))]

    def save_latest(self, contents: Contents, steps: int) -> None:
        self._write(self.folder / f"step_{steps:012d}.pt", contents)
        for old in self.newest_first()[self.keep :]:
            old.unlink()

    def save_best(self, contents: Contents) -> None:
        self._write(self.best, contents)

    def save_candidate(self, contents: Contents) -> None:
        self._write(self.candidate, contents)

    def read_latest(self, warn: Callable[[str], None]) -> tuple[Path, Contents] | None:
        """The newest whole checkpoint, or None if there are none. It is an error if all are damaged."""
        damaged: dict[Path, Unreadable] = {}
        # The list is taken afresh each time, because a run in progress may be replacing them.
        while paths := [path for path in self.newest_first() if path not in damaged]:
            try:
                contents = read_checkpoint(paths[0])
            except Unreadable as error:
                damaged[paths[0]] = error
                continue
            for path in filter(Path.exists, damaged):
                warn(f"{path} is damaged. Using {paths[0].name}.")
            return paths[0], contents
        if damaged:
            raise next(iter(damaged.values()))
        return None

    def set_aside_newer(self, resumed: Path) -> None:
        """Rename the damaged checkpoints that a resume passed over. They would otherwise count as the latest."""
        paths = self.newest_first()
        for path in paths[: paths.index(resumed)]:
            path.replace(path.with_suffix(".damaged"))

    def _write(self, path: Path, contents: Contents) -> None:
        self.folder.mkdir(exist_ok=True)
        with replacing(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **_plain(contents)}, file)


def read_checkpoint(path: Path) -> Contents:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = error.strerror if isinstance(error, FileNotFoundError | PermissionError) else None
        raise Unreadable(
            f"Cannot read the checkpoint {path}: {cause or 'it is damaged, or is not a checkpoint'}. Use another one."
        ) from error
    check_version(contents, path)
    if missing := [part for part in _PARTS if part not in contents]:
        raise Unreadable(f"The checkpoint {path} lacks its {missing[0]}. Use another one.")
    return contents


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
