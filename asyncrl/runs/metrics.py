"""metrics.jsonl and the TensorBoard events."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from asyncrl.atomic import replacing
from asyncrl.runs.appender import Appender
from asyncrl.runs.files import finite_or_none
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.progress import Progress

_SECTIONS = {
    "episode": ("score_mean", "return_mean", "length_mean", "human_normalized_score", "eval_score_mean"),
    "speed": ("fps", "busy_env", "busy_inference", "busy_learner", "cpu_percent", "memory_mib"),
    "totals": ("steps", "episodes", "updates", "seconds", "trained_steps", "target_updates", "restarts", "progress"),
}
_TAGS = {name: f"{section}/{name}" for section, names in _SECTIONS.items() for name in names}


def read_metrics(path: Path, about: int | None = None) -> list[dict[str, Any]]:
    """Every whole line, or about that many from the first to the last. One that a kill cut short is left out."""
    lines, texts = [], path.read_bytes().splitlines() if path.exists() else []
    for text in texts[: -2 : max(len(texts) // about, 1)] + texts[-2:] if about else texts:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and {"steps", "seconds"} <= line.keys():
            lines.append(line)
    return lines


class MetricsWriter:
    """Goes on from the checkpoint at `start`. What was written after it is of a lost future, and goes."""

    def __init__(self, folder: RunFolder, start: Progress) -> None:
        lines = read_metrics(folder.metrics) if start.steps else []
        kept = [line for line in lines if line["steps"] <= start.steps and line["seconds"] <= start.seconds]
        self.last_kept = kept[-1] if kept else {}
        self._last_steps: int | None = None
        with replacing(folder.metrics) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)
        self._file = Appender(folder.metrics)
        # TensorBoard's own writer would start a thread. It reads the files in the order of their names.
        self._events = RecordWriter(Appender(folder.path / f"events.out.tfevents.{time.time():.6f}"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=start.frames + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, values: dict[str, Any], final: bool = False) -> None:
        """Neither a stop nor a resume repeats a count of steps."""
        if values["steps"] == self.last_kept.get("steps"):
            return
        values, again = finite_or_none(values), final and values["steps"] == self._last_steps
        self._last_steps = values["steps"]
        self._file.write(json.dumps(values).encode() + b"\n", replace_last=again)
        scalars = [
            Summary.Value(tag=name if "/" in name else _TAGS.get(name, f"train/{name}"), simple_value=value)
            for name, value in values.items()
            if value is not None and name not in ("frames", "policy")
        ]
        self._add_event(step=values["frames"], summary=Summary(value=scalars))

    def close(self) -> None:
        self._file.close()
        self._events.close()

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
