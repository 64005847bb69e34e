"""Finding the checkpoint that a user means."""

import os
import sys
from pathlib import Path

from asyncrl.errors import SettingsError
from asyncrl.runs.checkpoints import Contents, read_checkpoint
from asyncrl.runs.folder import RunFolder

PathLike = str | os.PathLike[str]


def open_checkpoint(run: PathLike, checkpoint: PathLike = "latest") -> tuple[Path, Contents]:
    """`run` is a run's folder or a checkpoint file. `checkpoint` is "latest", "best" or a file."""
    path = Path(run).expanduser()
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
    if latest := checkpoints.read_latest(_warn):
        if checkpoint == "best":
            _warn("This run has no best checkpoint, as no episode has ended. Using the latest.")
        return latest
    inside = sorted(path.glob("*/checkpoints"), key=lambda folder: folder.stat().st_mtime)
    hint = f"Name one run inside it, such as {inside[-1].parent}" if inside else "Train first, or wait for a save."
    raise SettingsError(f"{path} has no checkpoint. {hint}")


def _warn(text: str) -> None:
    print(text, file=sys.stderr)
