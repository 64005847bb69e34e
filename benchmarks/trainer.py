"""A train subprocess for fault injection, and a check for the processes and files that it leaks."""

import contextlib
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from asyncrl.runs.metrics import read_metrics


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Trainer:
    """A train subprocess. A marker in its environment identifies all its descendants, even orphans."""

    def __init__(self, folder: Path, flags: str, launcher: Sequence[str] = ()) -> None:
        self.run, self._temp, self._output = folder / "run", folder / "temp", folder / "output.txt"
        self._temp.mkdir(exist_ok=True)
        self._mark, self._shm_before = uuid.uuid4().hex, set(Path("/dev/shm").iterdir())
        train = [sys.executable, "-m", "asyncrl.train", "--train_dir", folder, "--experiment=run", *flags.split()]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*launcher, *train],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {"ASYNCRL_MARK": self._mark, "TMPDIR": str(self._temp)},
                start_new_session=True,
            )

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def output(self) -> str:
        return self._output.read_text()

    def log(self) -> str:
        return (self.run / "train.log").read_text()

    def metrics(self) -> list[dict]:
        return read_metrics(self.run / "metrics.jsonl")

    def wait_for_training(self) -> None:
        wait_until(lambda: "First update" in self.output() or self.process.poll() is not None, 300)
        if "First update" not in self.output():
            raise RuntimeError(f"The run did not train:\n{self.output()}")

    def workers(self) -> dict[str, int]:
        return {name: int(pid) for name, pid in re.findall(r":\d\d (.*) is process (\d+)", self.log())}

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ASYNCRL_MARK") == self._mark:
                    found.append(process)
        return found

    def pause(self) -> None:
        for process in self.processes():
            process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            process.resume()

    def leftovers(self) -> list[object]:
        files = set(Path("/dev/shm").iterdir()) - self._shm_before
        for process in psutil.process_iter() if files else ():  # those of another run are in use
            with contextlib.suppress(psutil.Error):
                files -= {Path(mapped.path) for mapped in process.memory_maps()}
        return [*self.processes(), *filter(Path.exists, files), *self._temp.iterdir()]
