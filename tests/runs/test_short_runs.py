"""What a short run shows: the points of its curve, and its rewards before any episode ends."""

import pytest
from helpers import PROCESSES, QUICK, USER_ENVS, read_lines

import asyncrl
from asyncrl.runs.curve_points import CurvePoints


def count_points(trajectories, limit=None):
    points = CurvePoints()
    return sum(points.take(256 * i, limit and i / limit) for i in range(1, trajectories + 1))


def test_points_follow_progress_wherever_the_run_ends_and_stay_few():
    assert count_points(20, limit=20) == 20
    assert min(count_points(n, limit) for n in (70, 500, 5000) for limit in (None, n, 10**6)) >= 50
    assert count_points(100_000, limit=100_000) < 350


def test_no_point_is_due_without_new_steps():
    points = CurvePoints(steps=64)
    assert [points.take(*x) for x in [(64, 0.1), (96, 0.1), (96, 0.5), (97, 0.5)]] == [False, True, False, True]


@pytest.mark.parametrize("placement", [QUICK, QUICK | {"num_policies": 2}, PROCESSES | {"rollout": 8, "seed": 0}])
def test_a_short_run_has_fifty_points_for_each_policy_and_few_status_lines(placement, capsys):
    result = asyncrl.run(**placement | {"experiment_summaries_interval": 10}, env="toy_discrete", train_for_steps=3200)
    for policy in range(placement.get("num_policies", 1)):
        steps = [line["steps"] for line in read_lines(result.run_dir) if line["policy"] == policy]
        assert len(set(steps)) >= 50 and steps == sorted(steps)
    assert capsys.readouterr().out.count(" fps ") < 10


def test_a_run_that_stops_at_a_score_long_before_its_limit_has_a_point_for_each_trajectory():
    result = asyncrl.run(**QUICK, env=f"{USER_ENVS}:Counter", env_kwargs={"length": 8}, stop_at_score=8)
    assert [line["steps"] for line in read_lines(result.run_dir)] == [*range(32, 801, 32)]


def test_the_running_return_stands_in_until_the_first_episodes_end(capsys):
    settings = QUICK | {"env": f"{USER_ENVS}:Counter", "env_kwargs": {"length": 32}, "reward_scale": 0.5}
    lines = read_lines(asyncrl.run(**settings, train_for_steps=160).run_dir)
    assert [line["running_return_mean"] for line in lines] == [4, 8, 12, None, None]
    assert [line["score_mean"] for line in lines] == [None, None, None, 32, 32]
    assert {line["reward_mean"] for line in lines} == {0.5}
    capsys.readouterr()
    asyncrl.run(**settings, train_for_steps=64)
    output = capsys.readouterr().out
    assert "score -  return_so_far 8  " in output and "Each env took 16 steps. Lower --num_envs" in output
