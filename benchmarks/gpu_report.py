"""The CUDA tests and the GPU benchmarks, most important first, within a time limit. It ends with a table of figures.

`--device cpu` runs the same steps on the CPU, which checks this script.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from asyncrl.system import machine

ROOT = Path(__file__).resolve().parent.parent
STOP_SEC = 10
"""How long a step gets to stop, once its time is up."""


class Report:
    def __init__(self, device: str, seconds: float, folder: Path) -> None:
        self.device, self.folder, self.deadline = device, folder, time.monotonic() + seconds - STOP_SEC
        self.rows: list[tuple[str, str]] = []
        self.failed, self.limit = False, 0.0

    def step(self, title: str, seconds: float, measure: Callable[[], str]) -> None:
        self.limit, result = min(seconds, self.deadline - time.monotonic()), "not run: no time was left"
        if self.limit >= seconds / 3:
            print(f"\n== {title} (at most {self.limit:.0f} s)", flush=True)
            try:
                result = measure()
            except (LookupError, OSError, ValueError) as error:
                self.failed, result = True, f"FAILED: {error!r}"
        self.rows.append((title, result))
        print(f"== {title}: {result}", flush=True)

    def python(self, *arguments: object) -> tuple[int, list[str]]:
        """The exit status and the lines of output, which are printed as they come."""
        command = [sys.executable, "-u", *map(str, arguments)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            timers = [
                threading.Timer(self.limit, process.send_signal, [signal.SIGINT]),
                threading.Timer(self.limit + STOP_SEC, process.kill),
            ]
            for timer in timers:
                timer.start()
            lines = [print(line, end="", flush=True) or line.strip() for line in process.stdout]
            for timer in timers:
                timer.cancel()
        return process.returncode, lines

    def tests(self, marks: str) -> str:
        selection = ["-m", f"gpu and {marks}"] if self.device != "cpu" else ["-m", marks, "-k", "cpu"]
        status, lines = self.python("-m", "pytest", "tests/workers/test_cuda.py", *selection, "-v", "--tb=short")
        self.failed |= status != 0
        return lines[-1].strip("= ") + (", and then out of time" if status == 2 else "")

    def update(self) -> str:
        _, lines = self.python("benchmarks/update_modes.py", "appo:doom_battle", "--device", self.device, "--seconds=2")
        eager, graph = (cell.strip() for cell in lines[2].split("|")[4:6])
        return f"{graph} ms as a graph, {eager} ms eagerly"

    def doom(self) -> str:
        flags = "--env=doom_battle", f"--device={self.device}", "--seconds=5", "--json"
        result = json.loads("".join(self.python("-m", "asyncrl.bench", *flags)[1]))
        return f"{result['train_fps']:,.0f} FPS, {result['train_fps'] / result['sample_fps']:.0%} of the sampler alone"

    def score(self, score: float, flags: str) -> str:
        run = self.folder / f"run_{len(self.rows)}"
        place = f"--device={self.device}", f"--train_dir={self.folder}", f"--experiment={run.name}"
        self.python("-m", "asyncrl.train", *flags.split(), f"--stop_at_score={score}", "--seed=1", *place)
        s = json.loads((run / "summary.json").read_text())
        self.failed |= s["outcome"] == "failed"
        reached = "reached" if s["outcome"] == "stop_at_score" else f"not reached: {s['score_mean']}"
        return f"{reached} in {s['seconds']:.0f} s and {s['frames']:,} frames, {s['update_mode']} updates"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=530)
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU.")
    with tempfile.TemporaryDirectory() as folder:
        r = Report(arguments.device, arguments.seconds, Path(folder))
        pong = "--env=atari_pong --train_for_frames=20M"
        cart_poles = "--env=examples/tensor_env.py:CartPoles --num_envs=4096"
        r.step("Tests of graphs and transfers", 70, lambda: r.tests("not full"))
        r.step("A default doom_battle update", 40, r.update)
        r.step("Default doom_battle", 90, r.doom)
        r.step("Tests of whole runs", 210, lambda: r.tests("full"))
        r.step("Pong to 18 with APPO", 190, lambda: r.score(18, pong))
        r.step(
            "4,096 cart-poles to 475",
            30,
            lambda: r.score(475, cart_poles),
        )
        r.step("Pong to 18 with R2D2", 490, lambda: r.score(18, f"{pong} --algo=r2d2"))
    name = torch.cuda.get_device_name(r.device) if r.device != "cpu" else "no GPU"
    print(f"\n{name}, {machine.usable_cores()} cores, PyTorch {torch.__version__}\n\n| work | result |\n|---|---|")
    print("\n".join(f"| {title} | {result} |" for title, result in r.rows))
    return int(r.failed)


if __name__ == "__main__":
    sys.exit(main())
