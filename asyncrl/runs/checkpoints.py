"""Checkpoints: tensors and plain values only, so that they load with `weights_only=True` and can run no code."""

import io
import itertools
import logging
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.runs.format import FORMAT_VERSION, check_version, migrate
from asyncrl.system.files import replacing

logger = logging.getLogger(__name__)

Checkpoint = dict[str, Any]
_REQUIRED_KEYS = ("config", "spaces", "model", "learner", "progress")


class Unreadable(SettingsError):
    """The file is damaged, as opposed to intact and of a newer format."""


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

    @property
    def milestones(self) -> Path:
        return self.folder / "milestones"

    @property
    def pool(self) -> Path:
        return self.folder / "pool"

    def newest_first(self) -> list[Path]:
        """The paths of the latest checkpoints and the milestones."""
        return list(self._steps_in(self.folder, self.milestones))

    def exist(self) -> bool:
        """Whether there is anything to resume from."""
        return bool(self.newest_first()) or self.best.exists()

    def past_versions(self) -> list[Path]:
        """The checkpoints in the opponent pool, newest first."""
        return list(self._steps_in(self.pool))

    def save_past_version(self, contents: Checkpoint, steps: int, keep: int) -> None:
        """Add to the opponent pool and keep the newest `keep`. Delete any beyond `steps`, which a killed run left."""
        self._write(self.pool / f"step_{steps:012d}.pt", contents)
        found = self._steps_in(self.pool)
        for path in found.keys() - [path for path, at in found.items() if at <= steps][:keep]:
            path.unlink(missing_ok=True)

    def save_latest(self, contents: Checkpoint, steps: int) -> None:
        self._write(self.folder / f"step_{steps:012d}.pt", contents)
        for old in [path for path in self.newest_first() if path.parent == self.folder][self.keep :]:
            old.unlink(missing_ok=True)

    def save_milestone(self, contents: Checkpoint, steps: int) -> None:
        self._write(self.milestones / f"step_{steps:012d}.pt", contents)

    def save_best(self, contents: Checkpoint) -> None:
        self._write(self.best, contents)

    def save_candidate(self, contents: Checkpoint) -> None:
        self._write(self.candidate, contents)

    def drop_candidate(self) -> None:
        self.candidate.unlink(missing_ok=True)

    def promote_candidate(self) -> None:
        self.candidate.replace(self.best)

    def retire_best(self, steps: int) -> Path:
        """Keep the best checkpoint under another name, since later scores are not comparable with it."""
        names = (self.folder / f"best_until_{steps}{f'_{n}' if n else ''}.pt" for n in itertools.count())
        return self.best.replace(next(path for path in names if not path.exists()))

    def read_latest(self) -> tuple[Path, Checkpoint] | None:
        """The newest intact checkpoint, else the best, or None if there are none. Raises if all are damaged."""
        damaged: dict[Path, Unreadable] = {}
        # List the files again each time, because a run in progress may be replacing them.
        while paths := [x for x in (*self.newest_first(), *filter(Path.exists, [self.best])) if x not in damaged]:
            try:
                contents = read_checkpoint(paths[0])
            except Unreadable as error:
                damaged[paths[0]] = error
                continue
            for path in filter(Path.exists, damaged):
                logger.warning(f"{path} is damaged. Using {paths[0].name}.")
            return paths[0], contents
        if damaged:
            raise next(iter(damaged.values()))
        return None

    def set_aside_newer(self, resumed: Path) -> None:
        """Rename the damaged checkpoints that a resume skipped. They would otherwise count as the latest."""
        for path in itertools.takewhile(resumed.__ne__, self.newest_first()):
            path.replace(path.with_suffix(".damaged"))

    def _steps_in(self, *folders: Path) -> dict[Path, int]:
        paths = (path for folder in folders for path in folder.glob("*.pt"))
        steps = {path: int(name[1]) for path in paths if (name := re.fullmatch(r"step_(\d+)\.pt", path.name))}
        return dict(sorted(steps.items(), key=lambda item: -item[1]))

    def _write(self, path: Path, contents: Checkpoint) -> None:
        data = io.BytesIO()  # writing to the file, torch would hide why it failed
        torch.save({"format_version": FORMAT_VERSION, **_to_cpu(contents)}, data)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data.getbuffer())


class NoCheckpoints(Checkpoints):
    """A no-op `Checkpoints`, for ranks other than 0."""

    @property
    def best(self) -> Path:
        return self.folder / "none"

    def drop_candidate(self) -> None:
        pass

    def _steps_in(self, *folders: Path) -> dict[Path, int]:
        return {}

    def _write(self, path: Path, contents: Checkpoint) -> None:
        pass


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:  # opened only once, as a run in progress may replace it
            if zipfile.is_zipfile(file) and (member := zipfile.ZipFile(file).testzip()):  # torch skips the checksums
                raise ValueError(f"{member} has changed")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = error.strerror if isinstance(error, FileNotFoundError | PermissionError) else None
        raise Unreadable(
            f"Cannot read the checkpoint {path}: {cause or 'it is damaged, or is not a checkpoint'}. Use another one."
        ) from error
    check_version(contents, path)
    if missing := [key for key in _REQUIRED_KEYS if key not in contents]:
        raise Unreadable(f"The checkpoint {path} lacks its {missing[0]}. Use another one.")
    return migrate(contents)


def _to_cpu(value: Any, name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _to_cpu(item, f"{name}/{key}") for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if name.startswith(("/model", "/learner")) and not value.isfinite().all():
        raise RunError(
            f"{name[1:]} has become NaN or infinite, so it was not saved. "
            "Lower --learning_rate, and resume from the last checkpoint."
        )
    return value
