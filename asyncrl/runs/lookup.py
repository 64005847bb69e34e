"""Finding the checkpoint that a user means."""

import itertools
import logging
import os
from pathlib import Path

from asyncrl.core.errors import SettingsError
from asyncrl.runs.checkpoints import Checkpoint, read_checkpoint
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.hub import local_path

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def open_checkpoint(
    run: PathLike, checkpoint: PathLike = "latest", policy: int | None = None
) -> tuple[Path, Checkpoint]:
    """`run` is a run's folder, a checkpoint file or a run on the Hub. `checkpoint` is "latest", "best" or a file."""
    path = local_path(run)
    if path.is_dir():
        path = _policy_folder(RunFolder(path), policy)
    elif policy is not None and path.is_file():
        raise SettingsError(f"{path} is one policy's checkpoint. Leave out --policy, or name the run's folder.")
    if checkpoint not in ("latest", "best"):
        named = Path(checkpoint).expanduser()
        path = next((p for p in (named, path / named, path / "checkpoints" / named) if p.is_file()), named)
        return path, read_checkpoint(path)
    if path.is_file():
        return path, read_checkpoint(path)
    if not path.is_dir():
        raise SettingsError(f"There is no run at {path}. Give the folder that train printed.")
    checkpoints = RunFolder(path).checkpoints()
    if checkpoint == "best" and checkpoints.best.exists():
        return checkpoints.best, read_checkpoint(checkpoints.best)
    if latest := checkpoints.read_latest():
        if checkpoint == "best":
            logger.warning("This run has no best checkpoint, as no episode has ended. Using the latest.")
        return latest
    inside = sorted(path.glob("*/checkpoints"), key=lambda folder: folder.stat().st_mtime)
    hint = f"Name one run inside it, such as {inside[-1].parent}" if inside else "Train first, or wait for a save."
    raise SettingsError(f"{path} has no checkpoint. {hint}")


def run_of(path: Path) -> Path:
    """The run's folder that a checkpoint, or a policy's own folder, is in."""
    folders = (path, *path.absolute().parents)
    return next((folder for folder in folders if RunFolder(folder).config.is_file()), path)


def _policy_folder(run: RunFolder, policy: int | None) -> Path:
    folder = run.of_policy(run.leader() if policy is None else policy)
    if policy and not folder.path.is_dir():
        count = next(p for p in itertools.count(1) if not run.of_policy(p).path.is_dir())
        raise SettingsError(f"{run.path} has no policy {policy}. Choose from {', '.join(map(str, range(count)))}.")
    return folder.path
