"""doom_battle kills at equal frames, with a fast precision and with fp32.

The fast precision may fall short by no more than the spread between fp32's seeds. Repeat the command to resume.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path


def kills(folder: Path, precision: str, seed: int, frames: str) -> tuple[str, float]:
    """The precision that was used, and the mean of 30 episodes."""
    run = folder / f"{precision}_{seed}"
    flags = (
        f"--env doom_battle --reward_info [] --precision {precision} "
        f"--seed {seed} --train_for_frames {frames} --experiment {run.name}"
    )
    train = [sys.executable, "-m", "asyncrl.train", "--train_dir", folder, *flags.split()]
    subprocess.run(train, stdout=sys.stderr, check=True)
    scored = json.loads(subprocess.check_output([sys.executable, "-m", "asyncrl.evaluate", run, "--json"]))
    return json.loads((run / "config.json").read_text())["precision"], scored["mean"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto", choices=["auto", "int16", "bf16"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--frames", default="4M")
    parser.add_argument("--train_dir", type=Path, default=Path("bench_results/precision"))
    args = parser.parse_args()
    names = args.precision, "fp32"
    runs = [[kills(args.train_dir, name, seed, args.frames) for name in names] for seed in args.seeds]
    print("| precision | kills, by seed | mean |\n|---|---|---|")
    scores = []
    for results in zip(*runs, strict=True):
        scores.append(seed_scores := [score for _, score in results])
        print(
            f"| {results[0][0]} | {', '.join(f'{x:.1f}' for x in seed_scores)} | {statistics.fmean(seed_scores):.1f} |"
        )
    fast, fp32 = scores
    met = statistics.fmean(fp32) - statistics.fmean(fast) <= max(fp32) - min(fp32)
    print("No worse than the spread." if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
