"""Scaling to many cores, simulated by workers of 8 envs that only sleep, with central inference and a small MLP.

Each worker could do 100 steps a second. Each component's CPU time per step must not grow with the worker count.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

SLEEP_SEC, MIN_EFFICIENCY, MIN_TRAINED_FRACTION = 0.01, 0.85, 0.95
COMPONENTS = ("runner", "learner", "inference", "rollout")


class Sleeper(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (8,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return np.zeros(8, np.float32), {}

    def step(self, action):
        time.sleep(SLEEP_SEC)
        self._steps += 1
        return np.zeros(8, np.float32), float(action), self._steps == 200, False, {}


def measure(workers: int, seconds: float) -> tuple[float, float, list[float]]:
    """Steps trained on per second, their fraction of those collected, and each component's CPU microseconds a step."""
    from trainer import Trainer

    flags = f"--env {Path(__file__).resolve()}:Sleeper --num_workers {workers} --num_envs_per_worker 8 --device cpu "
    flags += "--inference central --num_epochs 1 --train_for_steps 1e12 --experiment_summaries_interval 1"
    with tempfile.TemporaryDirectory() as folder, Trainer(Path(folder), flags) as trainer:
        trainer.wait_for_training()
        pids = {"runner": trainer.process.pid} | trainer.workers()

        def spent() -> np.ndarray:
            times = {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
            return np.array([sum(x for name, x in times.items() if name.startswith(role)) for role in COMPONENTS])

        time.sleep(5)
        skipped, before = len(trainer.metrics()), spent()
        time.sleep(seconds)
        lines, cpu = trainer.metrics()[skipped:], spent() - before
    # Every worker's steps arrive at about the same time, so the rate is the slope through all the lines.
    fps = np.polyfit([x["seconds"] for x in lines], [x["trained_steps"] for x in lines], 1)[0]
    return fps, lines[-1]["trained_steps"] / lines[-1]["steps"], list(1e6 * cpu / (fps * seconds))


def main() -> int:
    from asyncrl.system import machine

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--workers", type=int, nargs="+", default=[16, 64])
    args, met = parser.parse_args(), True
    print(json.dumps(machine.describe_hardware()), "\n")
    print(f"| workers | steps a second | of the ideal | trained on | CPU microseconds: {', '.join(COMPONENTS)} |")
    print("|---|---|---|---|---|")
    for workers in args.workers:
        fps, trained, costs = measure(workers, args.seconds)
        efficiency = fps * SLEEP_SEC / workers
        met &= (hit := efficiency >= MIN_EFFICIENCY and trained >= MIN_TRAINED_FRACTION)
        cells = f"{fps:,.0f} | {efficiency:.1%}{'' if hit else ': MISSED'} | {trained:.1%}"
        print(f"| {workers} | {cells} | {', '.join(f'{x:.0f}' for x in costs)} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
