"""Each actor-critic learns each toy skill. `make test` runs a part of the matrix, and `make test-full` all of it."""

import itertools

import gymnasium
import numpy as np
import pytest
from helpers import USER_ENVS, make_config

import asyncrl
from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.runs.metrics import read_metrics

SMALL = {"seed": 0, "device": "cpu", "num_envs": 16, "rollout": 8, "batch_size": 128, "learning_rate": 3e-3}
SMALL["learner_threads"] = 1
# Episodes of 5 straddle rollouts of 8, so state must carry from one to the next. With little entropy, a policy can rule
# out an answer before it remembers the cue for it, and then never tries that answer again.
MEMORY = {"env": "toy_memory", "train_for_steps": 25_000, "use_rnn": True, "exploration_loss_coeff": 0.1}
# Steps are for an algorithm that trains on each four times. One that trains on each once gets twice as many.
SKILLS = {
    "discrete": {"env": "toy_discrete", "train_for_steps": 10_000},
    "multi_head": {"env": "toy_multi_head", "train_for_steps": 15_000},
    "continuous": {"env": "toy_continuous", "train_for_steps": 30_000, "initial_stddev": 0.4, "gamma": 0.5},
    "image": {"env": "toy_image", "train_for_steps": 35_000, "learning_rate": 1e-3, "gamma": 0.5},
    "gru": MEMORY,
    "lstm": MEMORY | {"rnn_type": "lstm"},
    "time_limit": {"env": "toy_time_limit", "train_for_steps": 20_000, "gamma": 0.9},
}
OTHER_ALGORITHMS = [algo for algo, spec in ALGORITHMS.items() if spec.objective == "actor_critic" and algo != "appo"]
FORMS = {
    "impact": {},
    "clipped": {"appo_form": "clipped"},
    "impact_kl": {"use_kl_loss": True, "circular_buffer_size": 4, "num_epochs": 4},
    "clipped_vtrace": {"appo_form": "clipped", "with_vtrace": True},
    "a3c_rmsprop": {"algo": "a3c", "optimizer": "rmsprop", "num_workers": 2},
    "soap": {"optimizer": "soap"},
    "a3c_soap": {"algo": "a3c", "optimizer": "soap", "num_workers": 2},
    **{algo: {"algo": algo} for algo in OTHER_ALGORITHMS},
}
PLACEMENTS = {
    "serial": {"serial_mode": True},
    "local": {"inference": "local", "num_workers": 2},
    "central": {"inference": "central", "num_workers": 2},
}
IN_CI = {
    *((skill, "impact", "serial") for skill in SKILLS),
    *(("discrete", form, "serial") for form in FORMS),
    ("gru", "impact", "local"),
    ("gru", "impact", "central"),
    ("lstm", "a3c", "local"),
}
MAIN_SKILLS = ("discrete", "continuous", "lstm", "time_limit")
IN_FULL = {
    *itertools.product(MAIN_SKILLS, ("impact", *OTHER_ALGORITHMS), ("serial", "local")),
    *itertools.product(MAIN_SKILLS, ("clipped", "impact_kl", "clipped_vtrace"), ("serial",)),
    *itertools.product(("discrete",), ("clipped", "impala", "ppo", "a2c"), ("central",)),
    ("gru", "ppo", "serial"),
    ("lstm", "a3c_soap", "local"),
}
MATRIX = [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.full) for case in sorted(IN_CI | IN_FULL)]


@pytest.mark.parametrize(("skill", "form", "placement"), MATRIX)
def test_it_learns_the_toy_and_the_saved_policy_keeps_the_skill(skill, form, placement):
    settings = SMALL | SKILLS[skill] | FORMS[form] | PLACEMENTS[placement]
    settings["train_for_steps"] *= 2 if settings.get("algo") in ("impala", "a2c", "a3c") else 1
    result = asyncrl.run(**settings)
    scores = asyncrl.evaluate_run(result.run_dir, episodes=50, deterministic=True)
    if skill == "time_limit":  # it stays for 3, though leaving would score 4 or more
        assert scores["max"] == 3
        assert result.summary["score_mean"] < 3.2
    else:
        assert scores["mean"] > 0.9
        assert result.summary["score_mean"] > 0.8


@pytest.mark.parametrize("algo", ["appo", *(pytest.param(algo, marks=pytest.mark.full) for algo in OTHER_ALGORITHMS)])
def test_with_default_settings_a_recurrent_policy_learns_to_remember(algo):
    limits = {"train_for_steps": make_config(algo=algo).train_for_steps, "stop_at_score": 0.95}
    settings = {"env": "toy_memory", "use_rnn": True, "seed": 0, "serial_mode": True, "device": "cpu"}
    result = asyncrl.run(algo=algo, **settings, **limits)
    assert result.summary["outcome"] == "stop_at_score"
    assert asyncrl.evaluate_run(result.run_dir, episodes=50, deterministic=True)["mean"] > 0.9


def test_without_a_core_the_memory_toy_cannot_be_solved():
    result = asyncrl.run(**SMALL | SKILLS["gru"] | {"use_rnn": False, "serial_mode": True})
    assert result.summary["score_mean"] < 0.45


@pytest.mark.parametrize("settings", [{}, {"algo": "ppo", "normalize_returns": False}], ids=str)
def test_under_a_time_limit_the_value_converges_to_that_of_going_on(settings):
    result = asyncrl.run(
        **SMALL | settings, env=f"{USER_ENVS}:Forever", gamma=0.9, train_for_steps=25_000, serial_mode=True
    )
    assert asyncrl.load_policy(result.run_dir).value(np.zeros(2)) == pytest.approx(10, abs=0.1)


class PaidLast(gymnasium.Env):
    """Pays only for the last of 8 steps, which is the last row of every rollout."""

    observation_space, action_space = gymnasium.spaces.Discrete(9), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, float(self.t == 8 and action == 1), self.t == 8, False, {}


@pytest.mark.parametrize("algo", ["appo", "ppo"])
def test_a_reward_on_a_rollouts_last_row_is_learnt(algo):
    result = asyncrl.run(**SMALL, algo=algo, env=PaidLast, train_for_steps=10_000, serial_mode=True)
    assert result.summary["score_mean"] > 0.95


@pytest.mark.full
@pytest.mark.parametrize(
    ("algo", "env", "score"),
    [*((algo, "CartPole-v1", 475) for algo in ("appo", *OTHER_ALGORITHMS)), ("appo", "Pendulum-v1", -250)],
)
def test_the_bare_command_solves_classic_control(algo, env, score):
    result = asyncrl.run(algo=algo, env=env, seed=0)
    assert asyncrl.evaluate_run(result.run_dir, episodes=30)["mean"] >= score


@pytest.mark.full
def test_appo_keeps_cartpole_solved_on_a_seed_where_adam_loses_it():
    run = asyncrl.run(env="CartPole-v1", serial_mode=True, seed=5, experiment_summaries_interval=0.5).run_dir
    rows = read_metrics(run / "metrics.jsonl")
    assert min(row["score_mean"] for row in rows if row["steps"] > 200_000) > 450


@pytest.mark.full
def test_appo_keeps_exploring_a_solved_maze_on_a_seed_where_standardised_advantages_lose_it():
    class StopEarly(asyncrl.Callback):
        def on_metrics(self, run, metrics):
            if metrics["steps"] > 250_000:
                run.stop()

    settings = {"env": "MiniGrid-DoorKey-5x5-v0", "train_for_steps": 1_000_000, "serial_mode": True, "seed": 2}
    run = asyncrl.run(**settings, learner_threads=1, callbacks=[StopEarly()]).run_dir
    rows = [row for row in read_metrics(run / "metrics.jsonl") if row["steps"] > 150_000]
    assert np.median([row["entropy"] for row in rows]) > 0.01 and np.median([row["score_mean"] for row in rows]) > 0.8


@pytest.mark.full
def test_it_learns_doom_basic():
    result = asyncrl.run(env="doom_basic", seed=0, train_for_steps=150_000)
    assert asyncrl.evaluate_run(result.run_dir, episodes=30)["mean"] > 0.5
