"""A report on 100 runs of 10,000 lines must take under 30 s and 1 GB, and every `--help` under a second."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS, LINES = 100, 10_000
SAMPLE = Path(__file__).resolve().parent.parent / "tests/released/v1_appo_gru"


def write_runs(folder: Path) -> None:
    """Five games, four variants and five seeds, with every key that a real run has."""
    record, line = (json.loads((SAMPLE / name).read_text()) for name in ("config.json", "metrics.jsonl"))
    changing = ("steps", "frames", "seconds", "score_mean")
    rest = json.dumps({key: value for key, value in line.items() if key not in changing})[1:]
    for i in range(RUNS):
        game, variant, seed = ("pong", "breakout", "qbert", "beam_rider", "space_invaders")[i % 5], i // 5 % 4, i // 20
        (run := folder / f"run_{i}").mkdir()
        changes = {"env": f"atari_{game}", "algo": ("impala", "ppo", "a2c", "appo")[variant], "seed": seed}
        (run / "config.json").write_text(json.dumps(record | changes))
        with (run / "metrics.jsonl").open("w") as file:
            for t in range(LINES):
                score = (1 + variant + seed / 4) * 10 ** (i % 5 / 2 - 1) * t**0.5 / 2
                file.write(
                    f'{{"steps": {1000 * t}, "frames": {4000 * t}, "seconds": {5 * t}, "score_mean": {score}, {rest}\n'
                )


def measure(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in GB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "asyncrl", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    names = ("train", "enjoy", "evaluate", "bench", "sweep", "report", "export", "list")
    slowest = max(measure(name, "--help")[0] for name in names)
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder))
        seconds, memory = measure(
            "report", folder, "--out", sys.argv[1] if sys.argv[1:] else Path(folder, "report.html")
        )
    met = slowest < 1 and seconds < 30 and memory < 1
    print(f"The slowest --help took {slowest:.2f} s. The report took {seconds:.1f} s and {memory:.2f} GB.")
    print("All are met." if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
