"""Reading and writing metrics.jsonl, the TensorBoard events and scores.csv."""

import csv
import io
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import finite_or_none
from asyncrl.runs.progress import Progress
from asyncrl.system.files import Appender, replacing

_SECTIONS = {
    "episode": (
        *("score_mean", "return_mean", "length_mean", "human_normalized_score", "eval_score_mean"),
        *("running_return_mean", "reward_mean"),
    ),
    "games": ("win_rate", "rating"),
    "speed": ("fps", "busy_env", "busy_inference", "busy_learner", "cpu_percent", "memory_mib"),
    "totals": ("steps", "episodes", "updates", "seconds", "trained_steps", "target_updates", "restarts", "progress"),
}
_TAGS = {name: f"{section}/{name}" for section, names in _SECTIONS.items() for name in names}


def read_metrics(path: Path, about: int | None = None, policy: int | None = None) -> list[dict[str, Any]]:
    """Parse metrics.jsonl, skipping any line that a kill cut short.

    `about` subsamples to roughly that many lines, from the first to the last. `policy` keeps only that policy's lines.
    """
    lines, texts = [], path.read_bytes().splitlines() if path.exists() else []
    if policy is not None:
        texts = [text for text in texts if text.startswith(b'{"policy": %d,' % policy)]
    for text in texts[: -2 : max(len(texts) // about, 1)] + texts[-2:] if about else texts:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and {"steps", "seconds"} <= line.keys():
            lines.append(line)
    return lines


class MetricsWriter:
    """Appends metrics from each policy's checkpoint, at `starts`. Newer lines are moved to `dropped_metrics`."""

    def __init__(self, folder: RunFolder, starts: Sequence[Progress]) -> None:
        def is_before_checkpoint(line: dict[str, Any]) -> bool:
            if (policy := line.get("policy", 0)) >= len(starts):
                return False
            start = starts[policy]
            return bool(start.steps and line["steps"] <= start.steps and line["seconds"] <= start.seconds)

        lines = read_metrics(folder.metrics)
        kept = list(filter(is_before_checkpoint, lines))
        if len(kept) < len(lines):
            with folder.dropped_metrics.open("a") as dropped:
                dropped.writelines(json.dumps(line) + "\n" for line in lines if not is_before_checkpoint(line))
        self.restarts: int = kept[-1].get("restarts", 0) if kept else 0
        self._kept_steps = {line.get("policy", 0): line["steps"] for line in kept}
        self._last: tuple[int, int] | None = None
        with replacing(folder.metrics) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)
        self._file = Appender(folder.metrics)
        self._events: list[RecordWriter] = []
        for policy, start in enumerate(starts):
            (policy_dir := folder.of_policy(policy).path).mkdir(parents=True, exist_ok=True)
            # TensorBoard's writer would start a thread. TensorBoard reads the files in the order of their names.
            self._events.append(RecordWriter(Appender(policy_dir / f"events.out.tfevents.{time.time():.6f}")))
            self._add_event(policy, file_version="brain.Event:2")
            self._add_event(policy, step=start.frames + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, values: dict[str, Any], final: bool = False) -> None:
        """Write one line. Neither a stop nor a resume writes a second line for the same step count."""
        policy, steps = values["policy"], values["steps"]
        if steps == self._kept_steps.get(policy):
            return
        values, replace_last = finite_or_none(values), final and (policy, steps) == self._last
        self._last = policy, steps
        self._file.write(json.dumps(values).encode() + b"\n", replace_last=replace_last)
        scalars = [
            Summary.Value(tag=name if "/" in name else _TAGS.get(name, f"train/{name}"), simple_value=value)
            for name, value in values.items()
            if value is not None and name not in ("frames", "policy")
        ]
        self._add_event(policy, step=values["frames"], summary=Summary(value=scalars))

    def close(self) -> None:
        for file in (self._file, *self._events):
            file.close()

    def _add_event(self, policy: int, **fields: Any) -> None:
        self._events[policy].write(Event(wall_time=time.time(), **fields).SerializeToString())


COLUMNS = (
    *("steps", "episodes", "elapsed", "mean", "median", "stdev", "max", "min", "mean_value", "mean_loss", "updates"),
    *("frames", "eval_episodes", "capped", "distinct", "human_normalized_score"),
)


class ScoresWriter:
    """scores.csv, with a row for each evaluation. Rows newer than the checkpoint at `steps` are dropped."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._rows: list[Mapping[str, Any]] = []
        if path.exists():
            rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig", errors="replace").splitlines()))
            self._rows = [row for row in rows if str(row.get("steps")).isdigit() and int(row["steps"]) <= steps]
            if self._rows != rows:
                self._write()

    def add(self, training: Mapping[str, Any], scores: Mapping[str, Any]) -> None:
        self._rows.append({**scores, "eval_episodes": scores["episodes"], **training})
        self._write()

    def _write(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())
