"""The replay on disk. docs/replay.md has the format.

A save writes the new timesteps as segment files, and then atomically replaces the index, which lists the segments in
use. So a kill at any moment leaves the previous save intact.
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
MAX_KEPT = 1.25
"""The maximum number of timesteps that a save keeps from earlier ones, as a multiple of the capacity."""
_INDEX = "index.npz"
_CHUNK_BYTES = 2 << 20  # the most that is copied at once
_SEGMENTS_PER_RING = 8  # a segment is deleted only when all its timesteps are evicted, so this bounds the waste


class UnusableReplay(Exception):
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
    """`env_spec` has the env settings that produced the data. Data saved under other settings is not restored.

    `defaults` stand in for the settings that did not exist yet when a replay was saved.
    """

    def __init__(self, folder: Path, env_spec: Mapping[str, Any] = {}, defaults: Mapping[str, Any] = {}) -> None:
        self._folder, self._env_spec, self._defaults = folder, comparable(env_spec), dict(defaults)
        self._segments: dict[str, np.ndarray] = {}
        """Each file that the index lists, and its range of timesteps as [start or stop, env]."""
        self.cancelled = False
        """Once this is set, a save that is under way fails at its next chunk."""

    def begin_save(self, replay: Replay) -> Callable[[], None]:
        """Snapshot the metadata. The returned function writes, and may run in a thread while the replay is in use."""
        items, store, usage = replay.held(), replay.store, replay.usage
        leaves = replay.leaves(items)
        header = {
            "format_version": FORMAT_VERSION,
            "fit": self._signature(replay.layout),
            "stride": replay.layout.stride,
        }
        header |= {"alpha": replay.alpha, "steps": replay.steps, "top_priority": replay.max_priority}
        arrays = {"begin": store.begin.copy(), "end": store.end.copy(), "histogram": usage.histogram.copy()}
        arrays |= {"weights": replay.tree.leaves[leaves], "uses": usage.uses[leaves], "born": usage.inserted_at[leaves]}
        arrays |= {"envs": items.envs.astype(np.int32), "numbers": np.diff(items.numbers, prepend=0)}
        return lambda: self._save(store, header, arrays)

    def restore(self, replay: Replay) -> None:
        """Fill an empty replay, whose capacity may differ. After `UnusableReplay`, it must be thrown away."""
        if not (self._folder / _INDEX).exists():
            raise UnusableReplay("is missing")
        try:
            with np.load(self._folder / _INDEX) as file:
                index = dict(file)
            header = json.loads(index["header"].item())
            saved, signature = self._defaults | header["fit"], self._signature(replay.layout)
            if differing := [name for name, x in signature.items() if not _is_compatible(name, saved.get(name, x), x)]:
                raise UnusableReplay(f"does not fit this run's {differing[0]}")
            dtypes = {name: dtype for name, _, dtype in saved["columns"]}
            self._read_segments(replay.store, header["segments"], index["end"], dtypes)
            _restore_items(replay, header, index)
        except UnusableReplay:
            raise
        except Exception as error:  # damage can show as almost anything
            raise UnusableReplay(f"is damaged ({error})") from None
        if saved["columns"] == signature["columns"]:  # otherwise the next save rewrites everything
            self._segments = dict(zip(header["segments"], index["segment_rows"], strict=True))

    def _save(self, store: Store, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        layout, begin, end = store.layout, arrays["begin"], arrays["end"]
        self._folder.mkdir(exist_ok=True)
        segments = {name: span for name, span in self._segments.items() if (span[1] > begin).any()}
        if sum((span[1] - span[0]).sum() for span in segments.values()) > MAX_KEPT * layout.envs * layout.ring:
            segments = {}  # a slow env is keeping files that hold only evicted data of the others
        start = np.max([begin, *(span[1] for span in segments.values())], axis=0)
        names = (f"segment_{n:06d}.zst" for n in itertools.count(self._last_number() + 1))
        written = []
        try:
            while (start < end).any():
                stop = np.minimum(start + _whole_rollouts(layout.ring / _SEGMENTS_PER_RING, layout), end)
                written.append(name := next(names))
                with replacing(self._folder / name) as file:
                    _write_segment(file, store, start, stop, self._check_cancelled)
                segments[name], start = np.stack((start, stop)), stop
            with replacing(self._folder / _INDEX) as file:
                text, spans = json.dumps(header | {"segments": list(segments)}), np.array(list(segments.values()))
                np.savez_compressed(file, header=text, segment_rows=spans, **arrays)  # type: ignore[arg-type]
        except OSError:
            for name in written:  # on a full disk, the next checkpoint needs the space
                (self._folder / name).unlink(missing_ok=True)
            raise
        self._segments = segments
        for path in self._folder.glob("*segment_*.zst*"):
            if path.name not in segments:
                path.unlink()

    def _check_cancelled(self) -> None:
        beat()
        if self.cancelled:
            raise InterruptedError

    def _signature(self, layout: Layout) -> dict[str, Any]:
        """The properties that must match for a saved replay to be restored."""
        sizes = {"num_envs": layout.envs, "rollout": layout.rollout, "stored_state": layout.state_size}
        return (
            self._env_spec | sizes | {"columns": [[name, list(c.shape), c.dtype] for name, c in layout.stored.items()]}
        )

    def _last_number(self) -> int:
        numbers = (path.stem.removeprefix("segment_") for path in self._folder.glob("segment_*.zst"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _read_segments(self, store: Store, segments: list[str], end: np.ndarray, dtypes: Mapping[str, str]) -> None:
        store.end[:] = 0
        for name in segments:
            with zstandard.open(self._folder / Path(name).name, "rb") as file:
                for env, start, stop in _read_chunks(file, store, dtypes):
                    if start != store.end[env]:  # the gap was overwritten before it could be saved
                        store.begin[env] = start
                    store.end[env] = stop
        if (store.end > end).any():
            raise ValueError("its timesteps do not match its index")
        emptied = store.end < end
        store.begin[emptied] = store.end[emptied] = end[emptied]
        np.maximum(store.begin, store.end - store.layout.ring, out=store.begin)


def _is_compatible(name: str, saved: Any, current: Any) -> bool:
    """Saved data stays usable if the env's file has moved, a float dtype has changed or the env has gained a mask."""
    if name == "env":
        return same_env(saved, current)
    if name == "columns":
        names = [field[0] for field in saved]
        current = [field for field in current if field[0] != MASK or MASK in names]
        saved, current = ([(name, shape, np.dtype(dtype).kind) for name, shape, dtype in x] for x in (saved, current))
    return bool(comparable(saved) == comparable(current))


def _whole_rollouts(timesteps: float, layout: Layout) -> int:
    return max(int(timesteps / layout.rollout), 1) * layout.rollout


def _file_order_views(store: Store, env: int, start: int, stop: int) -> Iterator[tuple[str, np.ndarray]]:
    """Named, flat views of a range of timesteps, in file order: field by field, and then the recurrent states."""
    for name, array in (*store.rings.items(), (STATE, store.states)):
        unit = store.layout.rollout if name == STATE else 1
        at, end = start // unit, stop // unit
        while at < end:
            view = array[env, at % array.shape[1] :][: end - at]
            at += len(view)
            yield name, view.reshape(-1)


def _write_segment(
    file: IO[bytes], store: Store, starts: np.ndarray, stops: np.ndarray, before_chunk: Callable[[], None]
) -> None:
    chunk_length = _whole_rollouts(_CHUNK_BYTES / store.layout.bytes_per_timestep, store.layout)
    with zstandard.ZstdCompressor(level=1, write_checksum=True).stream_writer(file, closefd=False) as writer:
        for env, (first, last) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            for at in range(first, last, chunk_length):
                before_chunk()
                with store.lock:
                    start, stop = max(at, int(store.begin[env])), min(at + chunk_length, last)
                    chunk = b"".join(array.data for _, array in _file_order_views(store, env, start, stop))
                if start < stop:
                    writer.write(np.array([env, start, stop], "<i8").tobytes())
                    writer.write(chunk)
        writer.write(np.full(3, -1, "<i8").tobytes())


def _read_chunks(file: IO[bytes], store: Store, dtypes: Mapping[str, str]) -> Iterator[tuple[int, int, int]]:
    """Read a segment into the store, yielding each chunk's (env, start, stop). `dtypes` are the file's, by field."""

    def fill(array: np.ndarray) -> np.ndarray:
        view = array.view(np.uint8)
        while len(view):
            if not (count := file.readinto(view)):  # type: ignore[attr-defined]
                raise EOFError("a segment is cut short")
            view = view[count:]
        return array

    while (chunk := fill(np.zeros(3, "<i8")).tolist())[0] >= 0:
        beat()
        for name, array in _file_order_views(store, *chunk):
            if name == MASK and name not in dtypes:
                array[:] = True
            elif dtypes.get(name, array.dtype) == array.dtype:
                fill(array)
            else:
                array[:] = fill(np.empty(len(array), dtypes[name]))
        yield tuple(chunk)
    file.read(1)  # reaching the end is what checks the checksum


def _restore_items(replay: Replay, header: dict[str, Any], index: dict[str, np.ndarray]) -> None:
    replay.steps, replay.max_priority = int(header["steps"]), float(header["top_priority"])
    for env in range(replay.layout.envs):  # one at a time, to keep the scratch arrays small
        replay.refresh_items(np.array([env]))
    replay.usage.histogram[:] = index["histogram"]
    if header["stride"] != replay.layout.stride:  # the items differ, so they keep their initial priorities
        return
    items = Items(index["envs"].astype(np.int64), index["numbers"].cumsum())
    leaves = replay.leaves(items)
    kept = replay.holds(items) & (replay.tree.leaves[leaves] > 0) & (index["weights"] > 0)
    replay.usage.uses[leaves[kept]], replay.usage.inserted_at[leaves[kept]] = (
        index["uses"][kept],
        index["born"][kept],
    )
    if header["alpha"]:
        weights = index["weights"][kept] ** (replay.alpha / header["alpha"])
        for indices in np.array_split(np.arange(len(weights)), replay.layout.envs):
            replay.tree.set(leaves[kept][indices], weights[indices])
