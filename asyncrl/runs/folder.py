"""A run's folder: finding it, locking it and clearing it."""

import errno
import fcntl
import itertools
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncrl.core.errors import SettingsError
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.format import check_version
from asyncrl.runs.record import Record
from asyncrl.system import descriptors
from asyncrl.system.files import PARTIAL

logger = logging.getLogger(__name__)

_LOCK, _POLICIES = ".lock", "policies"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def named(cls, train_dir: str, experiment: str) -> "RunFolder":
        name = Path(experiment)
        if name.is_absolute() or ".." in name.parts or not name.parts or not experiment.isprintable():
            raise SettingsError(
                f"--experiment={experiment!r} must name a folder inside train_dir. For another place, set --train_dir."
            )
        return cls(Path(train_dir).expanduser().absolute() / name)

    @classmethod
    def create_new(cls, train_dir: str, label: str) -> "RunFolder":
        stem = f"{re.sub(r'[^A-Za-z0-9-]+', '_', label).strip('_')[:80]}_{time.strftime('%Y%m%d_%H%M%S')}"
        for attempt in itertools.count(1):
            folder = cls.named(train_dir, stem if attempt == 1 else f"{stem}_{attempt}")
            with folder.explain_errors():
                folder.path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    folder.path.mkdir()
                except FileExistsError:
                    continue
            break
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def dropped_metrics(self) -> Path:
        return self.path / "metrics_dropped.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def scores(self) -> Path:
        return self.path / "scores.csv"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def ratings(self) -> Path:
        return self.path / "ratings.json"

    def of_policy(self, policy: int) -> "RunFolder":
        """Where that policy has its checkpoints, replay, evaluations and events. Policy 0 has the run's own folder."""
        return RunFolder(self.path / _POLICIES / str(policy)) if policy else self

    def leader(self) -> int:
        """The policy that the summary is about."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads(self.summary.read_bytes())["policy"])
        return 0

    def checkpoints(self, keep: int = 1) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints", keep)

    def is_used(self) -> bool:
        with self.explain_errors():
            return self.path.exists() and any(not path.match(PARTIAL) for path in self._contents())

    def read_record(self) -> Record:
        if not self.config.is_file():
            raise SettingsError(f"{self.path} is not a run: it has no config.json. Choose another folder.")
        try:
            record = json.loads(self.config.read_bytes())
        except (OSError, ValueError) as error:
            raise SettingsError(f"Cannot read {self.config}: {error}. Restore it, or choose another folder.") from None
        check_version(record, self.config)
        if not {"env", "auto", "task_source"} <= record.keys():
            raise SettingsError(f"{self.path} is not a run: asyncrl did not write its config.json.")
        return record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other runs out. The lock is released when this process exits."""
        with self.explain_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            fd = descriptors.keep_from_forks(os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SettingsError(f"Another run is using {self.path}. Stop it, or change --experiment.") from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                logger.warning(f"The file system of {self.path} has no locks. Start no other run in it.")
            yield
        finally:
            descriptors.close(fd)

    def delete_partial_files(self) -> None:
        """Delete the unfinished files that a kill left."""
        for policy in self._policy_folders():
            checkpoints = policy.checkpoints()
            for folder in (policy.path, checkpoints.folder, checkpoints.milestones, checkpoints.pool, policy.replay):
                for path in folder.glob(PARTIAL):
                    path.unlink()

    def move_aside(self) -> Path:
        """Move the contents to a new folder beside this one."""
        names = (self.path.with_name(f"{self.path.name}_old{n}") for n in itertools.count(1))
        destination = next(name for name in names if not name.exists())
        destination.mkdir()
        for path in sorted(self._contents(), key=self.config.__eq__):  # config.json last: it marks this as a run
            shutil.move(path, destination / path.name)
        return destination

    def clear(self) -> None:
        """Delete what the run wrote. Whatever else is kept inside stays."""
        for policy in self._policy_folders():
            for folder in (policy.checkpoints().folder, policy.replay):
                shutil.rmtree(folder, ignore_errors=True)
            for path in (policy.scores, *policy.path.glob("events.out.tfevents.*"), *policy.videos.glob("step_*.mp4")):
                path.unlink(missing_ok=True)
        for path in (self.metrics, self.dropped_metrics, self.summary, self.log, self.ratings, self.config):
            path.unlink(missing_ok=True)

    def _policy_folders(self) -> list["RunFolder"]:
        return [self, *(RunFolder(path) for path in self.path.glob(f"{_POLICIES}/*") if path.name.isdigit())]

    def _contents(self) -> list[Path]:
        return [path for path in self.path.iterdir() if path.name != _LOCK]

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn an `OSError` into a `SettingsError` that names the fix."""
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Free some disk space." if full else "Change --train_dir or --experiment."
            raise SettingsError(f"Cannot use {self.path} as a run's folder: {error.strerror}. {fix}") from None
