"""asyncrl beside its peers, on the same network, envs, batch and passes over the data.

They take turns, so that all meet the same machine. docs/performance.md has the method and the figures.
"""

import argparse
import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from watch import Watched, rate, watch

from asyncrl import machine

HERE = Path(__file__).resolve().parent
WARM_UP_SEC = 10
MIN_TRAINED_SHARE = 0.95
WORKERS = max(n for n in (1, 2, 4, 8, 16) if n <= machine.usable_cores())
SAMPLE_FACTORY_WORK = f"--num_workers={WORKERS} --num_envs_per_worker={32 // WORKERS} --batch_size=1024 --device=cpu"

Measures = dict[str, float]
Targets = dict[str, tuple[str, float]]
"""For a measure, "at least" or "at most", and the ratio of asyncrl to each peer."""


def install(peer: str, venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    requirements = ["-c", HERE.parent / "constraints.txt", "-r", HERE / "peers" / f"{peer}.txt"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True, stdout=sys.stderr)
    return python


def measures(watched: Watched, frames: list[tuple[float, int]], warm_at: float) -> Measures:
    fps = rate(frames, after=warm_at)
    return {"fps": fps, "memory_gib": watched.memory_gib, "first_update_sec": watched.first_update_sec}


def run_peer(command: list[str], folder: Path, seconds: float) -> Measures:
    (folder / "_vizdoom").mkdir()  # Sample Factory's engines race to create this

    def is_first_update(line: str) -> bool:
        # Sample Factory holds collection back while a full set of batches waits, and says so as its first update ends.
        return bool(re.search(r"Signal inference workers to resume|Total num frames: [1-9]", line))

    watched = watch(command, folder, is_first_update, seconds)
    end = watched.first_update_sec + seconds
    found = ((at, re.search(r"Total num frames: (\d+)", line)) for at, line in watched.lines if at <= end)
    frames = [(at, int(match[1])) for at, match in found if match]
    return measures(watched, frames, warm_at=watched.first_update_sec + WARM_UP_SEC)


def run_asyncrl(flags: list[str], folder: Path, seconds: float) -> Measures:
    work = "--preset benchmark --device cpu --train_dir . --experiment run"
    command = [sys.executable, "-m", "asyncrl.train", *work.split(), *flags]
    watched = watch(command, folder, lambda line: line.startswith("First update"), seconds)
    # The last line is written while it stops.
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()[:-1]]
    config = json.loads((folder / "run" / "config.json").read_text())
    # Like the peers' counters, this one has only frames that were trained on.
    reuse, start = (config["replay_ratio"], config["replay_start"]) if "replay_size" in lines[-1] else (1, 0)
    frames = [(x["seconds"], x["trained_steps"] / reuse * x["frames"] / max(x["steps"], 1)) for x in lines]
    share = lines[-1]["trained_steps"] / reuse / (lines[-1]["steps"] - start)
    print(f"  {config['precision']}, {config['inference']} inference", file=sys.stderr)
    return measures(watched, frames, warm_at=WARM_UP_SEC) | {"trained_share": share}


def report(results: dict[str, list[Measures]], targets: Targets) -> bool:
    print(json.dumps(machine.describe_hardware()))
    print("\n| measure | trainer | median (range) | asyncrl's ratio | target |\n|---|---|---|---|---|")
    share = min(run["trained_share"] for run in results["asyncrl"])
    met = share >= MIN_TRAINED_SHARE
    for measure in ("fps", "memory_gib", "first_update_sec"):
        style = ",.0f" if measure == "fps" else ".2f"
        ours = statistics.median(run[measure] for run in results["asyncrl"])
        for name, runs in results.items():
            values = sorted(run[measure] for run in runs)
            median, ratio, target = statistics.median(values), "", ""
            if name != "asyncrl":
                ratio = f"{ours / median:.2f}"
            if name != "asyncrl" and measure in targets:
                side, bound = targets[measure]
                hit = ours / median >= bound if side == "at least" else ours / median <= bound
                met, target = met and hit, f"{side} {bound}{'' if hit else ': MISSED'}"
            figures = f"{median:{style}} ({values[0]:{style}} to {values[-1]:{style}})"
            print(f"| {measure} | {name} | {figures} | {ratio} | {target} |")
    print(f"\nasyncrl did at least {share:.1%} of the training that its collected steps called for.")
    return met


def compare(about: str | None, work: str, peers: dict[str, list[str]], targets: Targets) -> int:
    """`work` is asyncrl's flags, and `peers` each one's arguments for Python. The result is 1 if a target is missed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trainers are ended too
    parser = argparse.ArgumentParser(description=about, epilog="Other flags go to asyncrl.train.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="how long each trains after its first update")
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".peers", help="where the peers are installed")
    args, extra = parser.parse_known_args()
    if args.seconds < 40 or args.rounds < 1:
        parser.error("a rate needs --seconds of 40 or more, and at least one round")
    commands = {peer: [str(install(peer, args.venvs.absolute() / peer)), *rest] for peer, rest in peers.items()}
    results: dict[str, list[Measures]] = {name: [] for name in ("asyncrl", *peers)}
    for round_ in range(1, args.rounds + 1):
        for name, runs in results.items():
            with tempfile.TemporaryDirectory() as folder:
                if name == "asyncrl":
                    runs.append(run_asyncrl([*work.split(), *extra], Path(folder), args.seconds))
                else:
                    runs.append(run_peer(commands[name], Path(folder), args.seconds))
            print(f"round {round_}, {name}: {runs[-1]}", file=sys.stderr)
    return 0 if report(results, targets) else 1
