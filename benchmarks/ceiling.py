"""Training FPS over the ceiling that the env, inference and the learner allow, on Doom and Pong, in both placements."""

import argparse
import json
import statistics
import sys

from asyncrl.runner.executors.forking import importing_torch
from asyncrl.system import machine

MIN_FRACTION = 0.85


def main() -> int:
    from asyncrl.experiments.bench.bottleneck import ceiling_fps
    from asyncrl.experiments.bench.stage_costs import stage_costs
    from asyncrl.experiments.bench.timing import endless_plan, time_run

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    args, met = parser.parse_args(), True
    print(json.dumps(machine.describe_hardware()), "\n")
    print("| | microseconds: env, inference, learner | ceiling | local | central |\n|---|---|---|---|---|")
    for env in ("doom_battle", "atari_pong"):
        settings = {"env": env, "preset": "benchmark", "device": "cpu"}
        local, central = (endless_plan(settings | {"inference": mode}) for mode in ("local", "central"))
        rounds = []
        for _ in range(args.rounds):  # the costs come between the two runs, so each is near them in time
            first, costs = time_run(local, args.seconds)[0], stage_costs(local, args.seconds)
            ceiling, micros = ceiling_fps(local, costs), (1e6 * cost.seconds for cost in costs.values())
            rounds.append((*micros, ceiling, first / ceiling, time_run(central, args.seconds)[0] / ceiling))
        *spent, ceilings, of_local, of_central = zip(*rounds, strict=True)
        cells = [", ".join(f"{statistics.median(x):.0f}" for x in spent), f"{statistics.median(ceilings):,.0f}"]
        for fractions in (of_local, of_central):
            met &= (hit := statistics.median(fractions) >= MIN_FRACTION)
            cell = f"{statistics.median(fractions):.0%} ({min(fractions):.0%} to {max(fractions):.0%})"
            cells.append(cell if hit else f"{cell}: MISSED")
        print(f"| {env} | {' | '.join(cells)} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    with importing_torch():
        sys.exit(main())
