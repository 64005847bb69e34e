"""The time of `Policy.act_batch` on 4,096 observations, beside the bare module's. It must be at most twice that."""

import argparse
import contextlib
import io
import sys
import tempfile
import timeit

import torch
from gymnasium.vector.utils import batch_space

import asyncrl

CASES = ["appo:CartPole-v1", "dqn:CartPole-v1", "r2d2:CartPole-v1", "appo:Pendulum-v1", "appo:toy_image"]
BATCH_SIZE, MAX_RATIO = 4096, 2


def milliseconds(algo: str, env: str) -> list[float]:
    """Of the module, of greedy actions and of sampled ones. Each is the best of 20, taken in turns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        policy = asyncrl.load_policy(asyncrl.Sampler(algo=algo, env=env, device="cpu").save(folder))
    obs = batch_space(policy.observation_space, BATCH_SIZE).sample()
    calls = (lambda: policy.module(obs), lambda: policy.act_batch(obs, None, True), lambda: policy.act_batch(obs))
    with torch.inference_mode():
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(20)]
    return [1000 * min(times) for times in zip(*rounds, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="ALGO:ENV")
    cases, passed = parser.parse_args().cases, True
    torch.set_num_threads(1)
    print("| algorithm | env | module, ms | greedy, ms | sampled, ms | ratio |\n|---|---|---|---|---|---|")
    for case in cases:
        algo, _, env = case.partition(":")
        bare, greedy, sampled = milliseconds(algo, env)
        ratio = max(greedy, sampled) / bare
        print(f"| {algo} | {env} | {bare:.2f} | {greedy:.2f} | {sampled:.2f} | {ratio:.2f} |")
        passed &= ratio <= MAX_RATIO
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
