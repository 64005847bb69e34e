"""Defaults follow the budget and the env's cost."""

import pytest
from helpers import make_config, plan_run, read_json

import asyncrl
from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.experiments.bench.timing import endless_plan


def sizes(family="continuous", **settings):
    c = make_config(family, **settings)
    return c.num_envs, c.batch_size, c.num_epochs


@pytest.mark.parametrize("family", ["continuous", "discrete"])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [(100, (4, 128, 8)), (50_000, (4, 128, 8)), (200_000, (8, 256, 8)), (10**6, (16, 512, 8)), (10**7, (32, 1024, 4))],
)
def test_fewer_steps_mean_fewer_envs_smaller_batches_and_more_reuse(family, steps, expected):
    assert sizes(family, train_for_steps=steps) == sizes(family, train_for_frames=steps) == expected


@pytest.mark.parametrize("family", ["discrete", "continuous", "doom"])
def test_a_run_with_no_end_in_sight_gets_the_sizes_of_the_default_limit(family):
    large = Hardware(32, "cuda", True)
    assert sizes(family, hardware=large, stop_at_score=1) == sizes(family, hardware=large)


def test_an_expensive_env_is_treated_as_a_small_budget():
    assert sizes(train_for_steps=10**7, costs=EnvCosts(step_seconds=0.03))[1:] == (256, 8)


def test_a_time_limit_counts_as_the_steps_that_fit_in_it():
    cheap, expensive = EnvCosts(step_seconds=1e-5), EnvCosts(step_seconds=9e-4)
    assert sizes(train_for_seconds=600, costs=cheap) == sizes(train_for_steps=10**7)
    assert sizes(train_for_seconds=100, costs=expensive) == sizes(train_for_steps=200_000)
    assert sizes(train_for_seconds=10**5, train_for_steps=200_000) == sizes(train_for_steps=200_000)


@pytest.mark.parametrize("algo", ["appo", "impala", "ppo", "a2c"])
@pytest.mark.parametrize("family", ["continuous", "discrete", "pixels", "doom"])
@pytest.mark.parametrize("step_seconds", [1e-5, 5e-3])
@pytest.mark.parametrize("steps", [50_000, 200_000])
def test_a_larger_machine_gets_as_many_updates_from_a_small_budget(algo, family, step_seconds, steps):
    settings = {"algo": algo, "train_for_steps": steps, "costs": EnvCosts(step_seconds=step_seconds)}
    envs, batch_size, epochs = sizes(family, algo=algo, train_for_steps=steps)
    for hardware in (Hardware(3, "cpu", False), Hardware(64, "cpu", False), Hardware(16, "cuda", True)):
        larger = sizes(family, hardware=hardware, **settings)
        assert larger[0] <= envs and larger[1] <= batch_size and larger[2] == epochs


def test_a_large_budget_still_fills_a_large_machine():
    c = make_config("doom", Hardware(32, "cuda", True), EnvCosts(step_seconds=1e-3))
    assert c.num_workers == 29 and c.num_envs == 8 * 29


@pytest.mark.parametrize("given", [{"serial_mode": True}, {"async_rl": False}, {"algo": "sac", "serial_mode": True}])
def test_a_reproducible_run_with_a_time_limit_depends_on_no_measurement(given):
    slow = EnvCosts(step_seconds=0.1)
    assert make_config(costs=slow, train_for_seconds=60, **given) == make_config(train_for_seconds=60, **given)


def test_given_values_and_presets_are_left_alone():
    assert sizes(train_for_steps=1000, num_envs=20, batch_size=640, num_epochs=3) == (20, 640, 3)
    assert sizes(train_for_steps=1000, preset="reference") == sizes(preset="reference")


@pytest.mark.parametrize(
    ("steps", "step_seconds", "updates_per_step"),
    [(1000, 0, 1), (10_000, 0, 1), (160_000, 0, 1 / 4), (10**8, 0, 1 / 16), (10**8, 1e-3, 1 / 4), (10**8, 1, 1)],
)
def test_sacs_replay_ratio(steps, step_seconds, updates_per_step):
    c = make_config("continuous", costs=EnvCosts(step_seconds=step_seconds), algo="sac", train_for_steps=steps)
    assert c.replay_ratio == updates_per_step * c.batch_size


def test_a_resume_with_a_larger_budget_keeps_the_chosen_values():
    run = asyncrl.run(env="toy_discrete", serial_mode=True, experiment="a", train_for_steps=300).run_dir
    first = read_json(run / "config.json")
    asyncrl.run(experiment="a", train_for_steps=10**8, stop_at_score=-1)
    for name in ("num_envs", "batch_size", "num_epochs"):
        assert read_json(run / "config.json")[name] == first[name] != getattr(make_config(train_for_steps=10**8), name)


def test_bench_times_the_sizes_that_train_would_choose():
    plan = endless_plan({"env": "toy_discrete", "device": "cpu", "train_for_steps": 200_000})
    assert plan.config.batch_size == plan_run(train_for_steps=200_000).config.batch_size == 256
    assert plan.first.algorithm.config.train_for_steps > 10**12


@pytest.mark.parametrize("cores", [1, 3, 64])
@pytest.mark.parametrize(
    ("costs", "given", "fewest"),
    [
        (EnvCosts(width=8), {"num_policies": 4}, 32),
        (EnvCosts(agents=8), {"num_policies": 2, "pbt_mix_policies_in_one_env": False}, 2),
        (EnvCosts(agents=8), {"self_play": "pool"}, 4),
    ],
)
def test_a_small_budget_leaves_enough_envs_for_every_policy(cores, costs, given, fewest):
    assert sizes(hardware=Hardware(cores, "cpu", False), costs=costs, train_for_steps=1000, **given)[0] >= fewest


def test_sac_spreads_few_expensive_steps_over_few_envs_and_counts_an_agents_cost():
    large = Hardware(64, "cpu", False)
    assert sizes(hardware=large, costs=EnvCosts(step_seconds=0.03), algo="sac", train_for_steps=10_000)[0] == 8
    alone, together = (
        make_config(costs=EnvCosts(step_seconds=agents * 5e-4, agents=agents), algo="sac", train_for_steps=10**7)
        for agents in (1, 10)
    )
    assert alone.replay_ratio == together.replay_ratio


def test_the_joined_batch_of_two_ranks_is_that_of_one_learner():
    assert 2 * sizes(hardware=Hardware(2, "cpu", False, ranks=2), train_for_steps=10**6)[1] == 512


@pytest.mark.parametrize("algo", ["appo", "sac"])
def test_a_runs_config_with_another_limit_follows_that(algo):
    run = asyncrl.run(algo=algo, env="toy_continuous", serial_mode=True, train_for_steps=40).run_dir
    copied = plan_run(run / "config.json", train_for_steps=10**7).config
    fresh = plan_run(algo=algo, env="toy_continuous", serial_mode=True, train_for_steps=10**7).config
    for name in ("num_envs", "batch_size", "num_epochs", "replay_ratio", "replay_start"):
        assert getattr(copied, name) == getattr(fresh, name)
