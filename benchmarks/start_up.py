"""Seconds from the command to the first update on a user's small env, beside Stable-Baselines3's default PPO.

Each way of starting asyncrl must take at most 1.2 times as long. An update is one optimiser step, in both libraries.
"""

import argparse
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from side_by_side import HERE, Peer
from watch import watch

from asyncrl.system import machine

MAX_RATIO = 1.2
PEER = "Stable-Baselines3"
SCRIPT = """import asyncrl
from my_env import make

if __name__ == "__main__":
    asyncrl.run(env=make, device="cpu")
"""
FILES = {
    "my_env.py": 'import gymnasium\n\n\ndef make():\n    return gymnasium.make("CartPole-v1")\n',
    "script.py": SCRIPT,
    "torch_script.py": f"import torch\n{SCRIPT}",
}
TRAIN = [sys.executable, "-m", "asyncrl.train", "--env", "my_env.py:make", "--device", "cpu"]
OURS = {
    "asyncrl train": TRAIN,
    "asyncrl.run": [sys.executable, "script.py"],
    "asyncrl.run, after import torch": [sys.executable, "torch_script.py"],
    "asyncrl train on one core, as a sweep's trial": ["taskset", "-c", str(machine.allowed_cores()[-1]), *TRAIN],
}


def first_update_sec(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text)
        return watch(command, Path(folder), lambda line: line.startswith("First update"), 0).first_update_sec


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trainers are ended too
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".peers", help="where the peer is installed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    commands = OURS | {PEER: Peer("stable-baselines3", "stable_baselines3_start_up.py").command(args.venvs)}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for round_ in range(1, args.rounds + 1):
        for name, command in commands.items():
            seconds[name].append(first_update_sec(command))
            print(f"round {round_}, {name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"| | first update, s | over {PEER} |\n|---|---|---|")
    for name, median in medians.items():
        spread = f"{min(seconds[name]):.2f} to {max(seconds[name]):.2f}"
        print(f"| {name} | {median:.2f} ({spread}) | {median / medians[PEER]:.2f} |")
    met = max(medians.values()) <= MAX_RATIO * medians[PEER]
    print(f"All are within {MAX_RATIO}." if met else f"MISSED: a ratio is above {MAX_RATIO}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
