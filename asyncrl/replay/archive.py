"""The replay on disk. docs/replay.md has the format.

A save writes the rows that are new as segments, and then replaces the index, which names the segments that count.
So a kill at any moment leaves the save before it whole.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard

from asyncrl.config.plain_values import comparable
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import STATE
from asyncrl.core.user_code import same_env
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import Items, Replay
from asyncrl.replay.store import Store
from asyncrl.system.files import replacing
from asyncrl.system.heartbeat import beat

FORMAT_VERSION = 1
MOST_KEPT = 1.25
"""The most rows that a save keeps from earlier ones, as a multiple of the capacity."""
_INDEX = "index.npz"
_PIECE_BYTES = 2 << 20  # all that is ever copied at once
_SEGMENTS_PER_RING = 8  # a segment goes only when all its rows have, so this bounds the waste


class Unusable(Exception):
    """The saved replay cannot be restored. The message says why, and follows "The saved replay"."""


def check_version(folder: Path) -> None:
    """Refuse a replay from a later release, which a refill would delete."""
    try:
        with np.load(folder / _INDEX) as index:
            version = int(json.loads(index["header"].item())["format_version"])
    except Exception:  # missing or damaged, which a restore reports
        return
    if version > FORMAT_VERSION:
        raise SettingsError(
            f"The replay in {folder} has format version {version}, and this asyncrl reads up to {FORMAT_VERSION}. "
            "Upgrade asyncrl."
        )


class Archive:
    """`env_spec` has the settings that gave the rows their meaning. Rows from other ones are not restored."""

    def __init__(self, folder: Path, env_spec: Mapping[str, Any] = {}) -> None:
        self._folder, self._env_spec = folder, comparable(env_spec)
        self._segments: dict[str, np.ndarray] = {}
        """Each file that the index names, and its rows as [start or stop, env]."""
        self.cancelled = False
        """Once this is set, a save that is under way fails at its next piece."""

    def begin_save(self, replay: Replay) -> Callable[[], None]:
        """Note the replay's state. The result does the writing, and may run in a thread while the replay is in use."""
        items, store, usage = replay.held(), replay.store, replay.usage
        leaves = replay.leaves(items)
        header = {"format_version": FORMAT_VERSION, "fit": self._fit(replay.layout), "stride": replay.layout.stride}
        header |= {"alpha": replay.alpha, "steps": replay.steps, "top_priority": replay.top_priority}
        arrays = {"begin": store.begin.copy(), "end": store.end.copy(), "histogram": usage.histogram.copy()}
        arrays |= {"weights": replay.tree.leaves[leaves], "uses": usage.uses[leaves], "born": usage.born[leaves]}
        arrays |= {"envs": items.envs.astype(np.int32), "numbers": np.diff(items.numbers, prepend=0)}
        return lambda: self._save(store, header, arrays)

    def restore(self, replay: Replay) -> None:
        """Fill an empty replay, whose capacity may differ. After `Unusable`, it must be thrown away."""
        if not (self._folder / _INDEX).exists():
            raise Unusable("is missing")
        try:
            with np.load(self._folder / _INDEX) as file:
                index = dict(file)
            header = json.loads(index["header"].item())
            saved, fit = header["fit"], self._fit(replay.layout)
            if differing := [name for name, x in fit.items() if not _fits(name, saved.get(name, x), x)]:
                raise Unusable(f"does not fit this run's {differing[0]}")
            dtypes = {name: dtype for name, _, dtype in saved["columns"]}
            self._read_rows(replay.store, header["segments"], index["end"], dtypes)
            _restore_items(replay, header, index)
        except Unusable:
            raise
        except Exception as error:  # damage can show as almost anything
            raise Unusable(f"is damaged ({error})") from None
        if saved["columns"] == fit["columns"]:  # otherwise the next save writes every row anew
            self._segments = dict(zip(header["segments"], index["segment_rows"], strict=True))

    def _save(self, store: Store, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        layout, begin, end = store.layout, arrays["begin"], arrays["end"]
        self._folder.mkdir(exist_ok=True)
        segments = {name: rows for name, rows in self._segments.items() if (rows[1] > begin).any()}
        if sum((rows[1] - rows[0]).sum() for rows in segments.values()) > MOST_KEPT * layout.envs * layout.ring:
            segments = {}  # a slow env is keeping files that the others have long left behind
        start = np.max([begin, *(rows[1] for rows in segments.values())], axis=0)
        names = (f"segment_{n:06d}.zst" for n in itertools.count(self._last_number() + 1))
        written = []
        try:
            while (start < end).any():
                stop = np.minimum(start + _whole_rollouts(layout.ring / _SEGMENTS_PER_RING, layout), end)
                written.append(name := next(names))
                with replacing(self._folder / name) as file:
                    _write_segment(file, store, start, stop, self._go_on)
                segments[name], start = np.stack((start, stop)), stop
            with replacing(self._folder / _INDEX) as file:
                text, rows = json.dumps(header | {"segments": list(segments)}), np.array(list(segments.values()))
                np.savez_compressed(file, header=text, segment_rows=rows, **arrays)  # type: ignore[arg-type]
        except OSError:
            for name in written:  # on a full disk, the next checkpoint needs the room
                (self._folder / name).unlink(missing_ok=True)
            raise
        self._segments = segments
        for path in self._folder.glob("*segment_*.zst*"):
            if path.name not in segments:
                path.unlink()

    def _go_on(self) -> None:
        beat()
        if self.cancelled:
            raise InterruptedError

    def _fit(self, layout: Layout) -> dict[str, Any]:
        """What a replay must share with the saved one."""
        sizes = {"num_envs": layout.envs, "rollout": layout.rollout, "stored_state": layout.state_size}
        return (
            self._env_spec | sizes | {"columns": [[name, list(c.shape), c.dtype] for name, c in layout.stored.items()]}
        )

    def _last_number(self) -> int:
        numbers = (path.stem.removeprefix("segment_") for path in self._folder.glob("segment_*.zst"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _read_rows(self, store: Store, segments: list[str], end: np.ndarray, dtypes: Mapping[str, str]) -> None:
        store.end[:] = 0
        for name in segments:
            with zstandard.open(self._folder / Path(name).name, "rb") as file:
                for env, start, stop in _read_pieces(file, store, dtypes):
                    if start != store.end[env]:  # the rows between were overwritten before they could be saved
                        store.begin[env] = start
                    store.end[env] = stop
        if (store.end > end).any():
            raise ValueError("its rows do not match its index")
        emptied = store.end < end
        store.begin[emptied] = store.end[emptied] = end[emptied]
        np.maximum(store.begin, store.end - store.layout.ring, out=store.begin)


def _fits(name: str, saved: Any, now: Any) -> bool:
    """Rows still serve if the env's file has moved, floats have another width or the env has gained a mask."""
    if name == "env":
        return same_env(saved, now)
    if name == "columns":
        names = [column[0] for column in saved]
        now = [column for column in now if column[0] != MASK or MASK in names]
        saved, now = ([(name, shape, np.dtype(dtype).kind) for name, shape, dtype in x] for x in (saved, now))
    return bool(comparable(saved) == comparable(now))


def _whole_rollouts(rows: float, layout: Layout) -> int:
    return max(int(rows / layout.rollout), 1) * layout.rollout


def _parts(store: Store, env: int, start: int, stop: int) -> Iterator[tuple[str, np.ndarray]]:
    """Named, flat views of some rows, in the order of the file: column by column, and then the states."""
    for name, array in (*store.rings.items(), (STATE, store.states)):
        unit = store.layout.rollout if name == STATE else 1
        at, end = start // unit, stop // unit
        while at < end:
            view = array[env, at % array.shape[1] :][: end - at]
            at += len(view)
            yield name, view.reshape(-1)


def _write_segment(
    file: IO[bytes], store: Store, starts: np.ndarray, stops: np.ndarray, each: Callable[[], None]
) -> None:
    most = _whole_rollouts(_PIECE_BYTES / store.layout.bytes_per_row, store.layout)
    with zstandard.ZstdCompressor(level=1, write_checksum=True).stream_writer(file, closefd=False) as writer:
        for env, (first, last) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            for at in range(first, last, most):
                each()
                with store.lock:
                    start, stop = max(at, int(store.begin[env])), min(at + most, last)
                    piece = b"".join(part.data for _, part in _parts(store, env, start, stop))
                if start < stop:
                    writer.write(np.array([env, start, stop], "<i8").tobytes())
                    writer.write(piece)
        writer.write(np.full(3, -1, "<i8").tobytes())


def _read_pieces(file: IO[bytes], store: Store, dtypes: Mapping[str, str]) -> Iterator[tuple[int, int, int]]:
    """`dtypes` are those of the file's columns."""

    def fill(part: np.ndarray) -> np.ndarray:
        view = part.view(np.uint8)
        while len(view):
            if not (count := file.readinto(view)):  # type: ignore[attr-defined]
                raise EOFError("a segment is cut short")
            view = view[count:]
        return part

    while (piece := fill(np.zeros(3, "<i8")).tolist())[0] >= 0:
        beat()
        for name, part in _parts(store, *piece):
            if name == MASK and name not in dtypes:
                part[:] = True
            elif dtypes.get(name, part.dtype) == part.dtype:
                fill(part)
            else:
                part[:] = fill(np.empty(len(part), dtypes[name]))
        yield tuple(piece)
    file.read(1)  # reaching the end is what checks the checksum


def _restore_items(replay: Replay, header: dict[str, Any], index: dict[str, np.ndarray]) -> None:
    replay.steps, replay.top_priority = int(header["steps"]), float(header["top_priority"])
    for env in range(replay.layout.envs):  # one at a time, to keep the scratch arrays small
        replay.catch_up(np.array([env]))
    replay.usage.histogram[:] = index["histogram"]
    if header["stride"] != replay.layout.stride:  # they are other items, and keep their first priorities
        return
    items = Items(index["envs"].astype(np.int64), index["numbers"].cumsum())
    leaves = replay.leaves(items)
    kept = replay.holds(items) & (replay.tree.leaves[leaves] > 0) & (index["weights"] > 0)
    replay.usage.uses[leaves[kept]], replay.usage.born[leaves[kept]] = index["uses"][kept], index["born"][kept]
    if header["alpha"]:
        weights = index["weights"][kept] ** (replay.alpha / header["alpha"])
        for part in np.array_split(np.arange(len(weights)), replay.layout.envs):
            replay.tree.set(leaves[kept][part], weights[part])
