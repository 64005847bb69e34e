"""asyncrl beside its peers, on the same network, envs, batch and passes over the data.

The libraries take turns, so that all run under the same load. docs/performance.md has the method and the results.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from results import Measures, Target, report
from watch import Watched, rate, watch

from asyncrl.system import machine

HERE = Path(__file__).resolve().parent
WARM_UP_SEC = 10
WORKERS = max(n for n in (1, 2, 4, 8, 16) if n <= machine.usable_cores())
SAMPLE_FACTORY_WORK = f"--num_workers={WORKERS} --num_envs_per_worker={32 // WORKERS} --batch_size=1024 --device=cpu"
KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))


class Peer(NamedTuple):
    package: str
    """The name of the peer's requirements file in peers/."""
    arguments: str
    """Arguments for the Python interpreter. A script name is relative to peers/."""
    environment: Mapping[str, str] = {}

    def command(self, venvs: Path) -> list[str]:
        python = venvs.absolute() / self.package / "bin" / "python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
        requirements = ["-c", HERE.parent / "constraints.txt", "-r", HERE / "peers" / f"{self.package}.txt"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True, stdout=sys.stderr)
        words = [str(HERE / "peers" / word) if word.endswith(".py") else word for word in self.arguments.split()]
        return ["env", *(f"{name}={value}" for name, value in self.environment.items()), str(python), *words]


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
    work = "--preset benchmark --device cpu --train_for_steps 1e12 --train_dir . --experiment run"
    command = [sys.executable, "-m", "asyncrl.train", *work.split(), *flags]
    watched = watch(command, folder, lambda line: line.startswith("First update"), seconds)
    # The last line is written during shutdown.
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()[:-1]]
    config = json.loads((folder / "run" / "config.json").read_text())
    # Like the peers' counters, this one has only frames that were trained on.
    from_replay = "replay_size" in lines[-1]
    reuse, start = (config["replay_ratio"], config["replay_start"]) if from_replay else (config["num_epochs"], 0)
    frames = [(x["seconds"], x["trained_steps"] / reuse * x["frames"] / max(x["steps"], 1)) for x in lines]
    fraction = lines[-1]["trained_steps"] / reuse / (lines[-1]["steps"] - start)
    print(f"  {config['precision']}, {config['inference']} inference", file=sys.stderr)
    return measures(watched, frames, warm_at=WARM_UP_SEC) | {"trained_fraction": fraction}


def compare(about: str | None, ours: dict[str, str], peers: dict[str, Peer], targets: list[Target]) -> int:
    """`ours` has the flags of each asyncrl run. The result is 1 if a target is missed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trainers are ended too
    parser = argparse.ArgumentParser(description=about, epilog="Other flags go to asyncrl.train.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="how long each trains after its first update")
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".peers", help="where the peers are installed")
    parser.add_argument("--out", type=Path, default=HERE.parent / "bench_results", help="for the table and the plot")
    parser.add_argument("--peers", nargs="+", choices=list(peers), default=list(peers), help="run only these")
    args, extra = parser.parse_known_args()
    if args.seconds < 40 or args.rounds < 1:
        parser.error("a rate needs --seconds of 40 or more, and at least one round")
    peers = {name: peers[name] for name in args.peers}
    targets = [target for target in targets if peers.keys() >= set(target.against)]
    commands = {name: peer.command(args.venvs) for name, peer in peers.items()}
    results: dict[str, list[Measures]] = {name: [] for name in (*ours, *peers)}
    for round_ in range(1, args.rounds + 1):
        for name, runs in results.items():
            with tempfile.TemporaryDirectory() as folder:
                if name in ours:
                    runs.append(run_asyncrl([*ours[name].split(), *extra], Path(folder), args.seconds))
                else:
                    runs.append(run_peer(commands[name], Path(folder), args.seconds))
            print(f"round {round_}, {name}: {runs[-1]}", file=sys.stderr)
    return 0 if report(results, targets, args.out / Path(sys.argv[0]).stem) else 1
