"""The time of one update with default settings, run eagerly and as a graph. The graph must be the faster."""

import argparse
import sys

from asyncrl.api.training import gather_settings
from asyncrl.experiments.bench.stage_costs import update_seconds
from asyncrl.experiments.bench.timing import endless_plan

CASES = ["appo:CartPole-v1", "ppo:CartPole-v1", "dqn:CartPole-v1", "r2d2:CartPole-v1", "appo:HalfCheetah-v5"]
CASES += ["sac:HalfCheetah-v5"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="ALGO:ENV")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3)
    arguments, faster = parser.parse_args(), True
    print("| algorithm | env | batch | eager, ms | graph, ms | ratio |\n|---|---|---|---|---|---|")
    for case in arguments.cases:
        algo, _, env = case.partition(":")
        given = {"algo": algo, "env": env, "device": arguments.device}
        plans = [endless_plan(gather_settings(None, given | {"update_mode": mode})) for mode in ("eager", "graph")]
        eager, graph = (1000 * update_seconds(plan, arguments.seconds) for plan in plans)
        print(f"| {algo} | {env} | {plans[0].config.batch_size} | {eager:.2f} | {graph:.2f} | {eager / graph:.1f} |")
        faster &= graph < eager
    return 0 if faster else 1


if __name__ == "__main__":
    sys.exit(main())
