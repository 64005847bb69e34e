"""Each Q learner learns each toy skill. `make test` runs a part of the matrix, and `make test-full` all of it."""

import itertools

import numpy as np
import pytest
from helpers import Q_ALGORITHMS, REPLAY_ALGORITHMS, USER_ENVS, make_config
from test_actor_critic_learning import PLACEMENTS, PaidLast

import asyncrl

SMALL = {"seed": 0, "device": "cpu", "num_envs": 16, "rollout": 8, "batch_size": 128, "learning_rate": 5e-3}
SMALL |= {"learner_threads": 1, "gamma": 0.9, "encoder_mlp_layers": [32], "rnn_size": 32, "nonlinearity": "tanh"}
REPLAY = {"replay_ratio": 4, "target_update_every": 10, "v_min": 0, "v_max": 1, "num_atoms": 5}
SKILLS = {
    "discrete": {"env": "toy_discrete", "train_for_steps": 5000, "gamma": 0.5},
    "multi_head": {"env": "toy_multi_head", "train_for_steps": 7000, "gamma": 0.5},
    "image": {"env": "toy_image", "train_for_steps": 8000, "learning_rate": 2e-3, "gamma": 0.5},
    # Episodes of 5 straddle rollouts of 8, so state must carry from one to the next.
    "gru": {"env": f"{USER_ENVS}:ForcedWait", "train_for_steps": 20_000, "use_rnn": True, "rnn_type": "gru"},
    "lstm": {"env": "toy_memory", "train_for_steps": 15_000, "use_rnn": True, "rnn_type": "lstm"},
    "time_limit": {"env": "toy_time_limit", "train_for_steps": 10_000, "v_max": 12},
}
FORMS = {algo: {"algo": algo} for algo in Q_ALGORITHMS} | {
    f"dpp_{form}": {"algo": "dpp", "dpp_form": form} for form in ("logsumexp", "greedy")
}
IN_CI = {
    *(("discrete", form, "serial") for form in FORMS),
    *itertools.product(SKILLS, ("dqn", "pqn"), ("serial",)),
    ("lstm", "r2d2", "serial"),
    ("time_limit", "rainbow", "local"),
}
IN_FULL = {
    *itertools.product(("gru", "time_limit"), FORMS, ("serial",)),
    *itertools.product(("image", "multi_head"), ("r2d2", "rainbow", "iqn"), ("serial",)),
    *itertools.product(("lstm",), ("r2d2", "drqn", "apex", "pqn"), ("local", "central")),
}
MATRIX = [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.full) for case in sorted(IN_CI | IN_FULL)]


def train(form, placement="serial", **settings):
    own = REPLAY if FORMS[form]["algo"] in REPLAY_ALGORITHMS else {}
    settings["train_for_steps"] *= 1 if own else 2  # its targets move on only once for each rollout
    settings = SMALL | own | FORMS[form] | PLACEMENTS[placement] | settings
    config = make_config(**settings)
    unread = [] if config.use_rnn else ["rnn_size"]
    unread += [] if config.distributional == "c51" else ["v_min", "v_max", "num_atoms"]
    return asyncrl.run(**{name: value for name, value in settings.items() if name not in unread}).run_dir


@pytest.mark.parametrize(("skill", "form", "placement"), MATRIX)
def test_it_learns_the_toy_and_the_saved_policy_keeps_the_skill(skill, form, placement):
    run = train(form, placement, **SKILLS[skill])
    scores = asyncrl.evaluate_run(run, env=SKILLS[skill]["env"], episodes=50, deterministic=True)
    if skill == "time_limit":  # it stays for 3, though leaving would score 4 or more
        assert scores["max"] == 3
    else:
        assert scores["mean"] > 0.9


@pytest.mark.parametrize("form", [pytest.param(x, marks=() if x == "r2d2" else pytest.mark.full) for x in FORMS])
def test_without_a_core_the_memory_toy_cannot_be_solved(form):
    run = train(form, **SKILLS["gru"] | {"use_rnn": False})
    assert asyncrl.evaluate_run(run, env=SKILLS["gru"]["env"], episodes=200, deterministic=True)["mean"] < 0.45


@pytest.mark.parametrize("form", ["dqn", "rainbow", "pqn", pytest.param("r2d2", marks=pytest.mark.full)])
def test_under_a_time_limit_the_value_converges_to_that_of_going_on(form):
    run = train(form, env=f"{USER_ENVS}:Forever", train_for_steps=25_000, use_rnn=False, v_max=12)
    assert asyncrl.load_policy(run).value(np.zeros(2)) == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize("form", ["dqn", "pqn"])
def test_a_reward_on_a_rollouts_last_row_is_learnt(form):
    assert asyncrl.load_policy(train(form, env=PaidLast, train_for_steps=8000)).value(7) == pytest.approx(1, abs=0.05)


@pytest.mark.full
@pytest.mark.parametrize("algo", ["r2d2", "apex", "rainbow", "dqn", "pqn"])
def test_the_bare_command_solves_cartpole(algo):
    assert asyncrl.evaluate_run(asyncrl.run(algo=algo, env="CartPole-v1", seed=0).run_dir)["mean"] >= 475


@pytest.mark.full
def test_r2d2_balances_cartpole_without_its_velocities():
    env = f"{USER_ENVS}:cartpole_without_velocities"
    assert asyncrl.evaluate_run(asyncrl.run(algo="r2d2", env=env, seed=0).run_dir, env=env)["mean"] >= 200


@pytest.mark.full
def test_r2d2_learns_doom_basic():
    result = asyncrl.run(algo="r2d2", env="doom_basic", seed=0, train_for_steps=60_000, save_replay_every_sec=0)
    assert asyncrl.evaluate_run(result.run_dir)["mean"] > 0.5
