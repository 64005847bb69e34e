"""asyncrl beside Sample Factory on doom_battle: frames per second, memory and time to the first update.

Both get the same network, envs, batch and passes over the data. They take turns, so that both meet the same
machine. The exit status is 1 if a ratio misses its target. docs/performance.md has the method and the figures.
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
# Each measure's bounds on the ratio of asyncrl to Sample Factory.
TARGETS = {"fps": (2.0, None), "memory_gib": (None, 0.8), "first_update_sec": (None, 0.5)}


def install_sample_factory(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    requirements = ["-c", HERE.parent / "constraints.txt", "-r", HERE / "sample-factory-requirements.txt"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True, stdout=sys.stderr)
    return python


def measures(watched: Watched, frames: list[tuple[float, int]], warm_at: float) -> dict[str, float]:
    fps = rate(frames, after=warm_at)
    return {"fps": fps, "memory_gib": watched.memory_gib, "first_update_sec": watched.first_update_sec}


def run_sample_factory(python: Path, folder: Path, seconds: float, cores: int) -> dict[str, float]:
    (folder / "_vizdoom").mkdir()  # its engines race to create this
    flags = f"--num_workers={cores} --num_envs_per_worker={32 // cores} --batch_size=1024 --wide_aspect_ratio=False"
    command = [str(python), "-m", "sf_examples.vizdoom.train_vizdoom", "--env=doom_battle", "--use_rnn=True"]

    def is_first_update(line: str) -> bool:
        # It holds collection back while a full set of batches waits, and says so as its first update ends.
        return bool(re.search(r"Signal inference workers to resume|Total num frames: [1-9]", line))

    watched = watch([*command, *flags.split(), "--device=cpu"], folder, is_first_update, seconds)
    end = watched.first_update_sec + seconds
    found = ((at, re.search(r"Total num frames: (\d+)", line)) for at, line in watched.lines if at <= end)
    frames = [(at, int(match[1])) for at, match in found if match]
    return measures(watched, frames, warm_at=watched.first_update_sec + WARM_UP_SEC)


def run_asyncrl(folder: Path, seconds: float, extra: list[str]) -> dict[str, float]:
    flags = "--algo appo --env doom_battle --preset benchmark --device cpu --train_dir . --experiment run"
    command = [sys.executable, "-m", "asyncrl.train", *flags.split(), *extra]
    watched = watch(command, folder, lambda line: line.startswith("First update"), seconds)
    # The last line is written while it stops.
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()[:-1]]
    config = json.loads((folder / "run" / "config.json").read_text())
    # Like Sample Factory's counter, this one has only frames that were trained on.
    frames = [(line["seconds"], line["trained_steps"] * line["frames"] // max(line["steps"], 1)) for line in lines]
    share = lines[-1]["trained_steps"] / lines[-1]["steps"]
    print(f"  {config['precision']}, {config['inference']} inference", file=sys.stderr)
    return measures(watched, frames, warm_at=WARM_UP_SEC) | {"trained_share": share}


def report(results: dict[str, list[dict[str, float]]]) -> bool:
    print(json.dumps(machine.describe_hardware()))
    print("\n| median (range) | asyncrl | Sample Factory | ratio | target |\n|---|---|---|---|---|")
    share = min(run["trained_share"] for run in results["asyncrl"])
    met = share >= MIN_TRAINED_SHARE
    for measure, (low, high) in TARGETS.items():
        series = [sorted(run[measure] for run in runs) for runs in results.values()]
        ours, theirs = (statistics.median(values) for values in series)
        ratio, style = ours / theirs, ",.0f" if measure == "fps" else ".2f"
        hit = ratio >= low if low else ratio <= high
        met &= hit
        cells = [f"{statistics.median(v):{style}} ({v[0]:{style}} to {v[-1]:{style}})" for v in series]
        target = f"at least {low}" if low else f"at most {high}"
        print(f"| {measure} | {' | '.join(cells)} | {ratio:.2f} | {target}{'' if hit else ': MISSED'} |")
    print(f"\nasyncrl trained on at least {share:.1%} of the steps that it collected.")
    return met


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trainers are ended too
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to asyncrl.train.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=90, help="how long each trains after its first update")
    parser.add_argument("--venv", type=Path, default=HERE.parent / ".peers" / "sample-factory")
    args, extra = parser.parse_known_args()
    if args.seconds < 40 or args.rounds < 1:
        parser.error("a rate needs --seconds of 40 or more, and at least one round")
    python = install_sample_factory(args.venv.absolute())
    workers = max(n for n in (1, 2, 4, 8, 16) if n <= machine.usable_cores())
    trainers = {
        "asyncrl": lambda folder: run_asyncrl(folder, args.seconds, extra),
        "Sample Factory": lambda folder: run_sample_factory(python, folder, args.seconds, workers),
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in trainers}
    for round_ in range(1, args.rounds + 1):
        for name, trainer in trainers.items():
            with tempfile.TemporaryDirectory() as folder:
                results[name].append(trainer(Path(folder)))
            print(f"round {round_}, {name}: {results[name][-1]}", file=sys.stderr)
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
