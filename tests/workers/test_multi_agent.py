"""Multi-agent envs, several policies and self-play."""

import dataclasses
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROCESSES, QUICK, ROOT, Training, flags, in_process, load, make_config, read_json, read_lines
from user_games import Echo, Shifts

import asyncrl
from asyncrl.config.context import EnvCosts
from asyncrl.core.trajectory import empty_timestep, step_fields
from asyncrl.envs.batch.factory import open_shard
from asyncrl.envs.policy_mapping import EnvShard, PolicyAgents, assign_policies
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.runs.ratings import Ratings

ECHO = f"{ROOT}/tests/user_games.py:Echo"
CYCLES = f"{ROOT}/examples/light_cycles.py:LightCycles"
LEARNS = {"learning_rate": 0.01, "train_for_steps": 3000}
TWO_POLICIES = {"env": ECHO, "env_kwargs": {"signs": [3, 5, 3]}, "policy_mapping": {"caller_1": 1, "caller_*": 0}}


def roll_out(steps, **kwargs):
    """For each field of one game's trajectory, a list for each agent. Also the faults."""
    env_spec, faults = find_env_spec(Shifts, kwargs, {}), []
    found = probe(env_spec)
    env_spec, count = dataclasses.replace(env_spec, agents=tuple(found.agents)), len(found.agents)
    shard = EnvShard(range(1), (PolicyAgents(0, 0, range(count)),), ((0,) * count,))
    group = open_shard(env_spec, [found.spaces], shard, 0, faults.append)
    timesteps = [empty_timestep(step_fields(found.spaces), count) for _ in range(steps + 1)]
    for timestep in timesteps:  # slots hold whatever was there before
        for values in timestep.values():
            values[:] = 1
    group.reset_groups(timesteps[:1])
    for t in range(steps):
        group.step_groups(timesteps[t : t + 1], timesteps[t + 1 : t + 2])
    group.close()
    return {
        name: np.stack([timestep[name] for timestep in timesteps[:-1]], 1).squeeze().tolist() for name in timesteps[0]
    }, faults


def test_an_agent_has_valid_timesteps_only_while_it_is_present():
    x, faults = roll_out(6)
    assert not faults
    assert x["valid"] == [[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 0, 1]]
    assert x["obs"] == [[10, 11, 0, 0, 10, 11], [0, 11, 12, 13, 0, 11]]
    assert x["reward"] == [[1, 1, 0, 0, 1, 1], [0, 2, 2, 2, 0, 2]]
    assert x["terminated"] == [[0, 1, 0, 0, 0, 1], [0, 0, 0, 1, 0, 0]]
    assert x["episode_length"] == [[0, 2, 0, 0, 0, 2], [0, 0, 0, 3, 0, 0]]
    assert np.multiply(x["first"], x["valid"]).tolist() == [[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 1]]
    assert (x["episode_score"][0][1], x["episode_score"][1][3]) == (2, 6)


def test_a_truncated_agent_bootstraps_from_its_own_final_observation():
    x, _ = roll_out(6, truncate=True)
    assert x["valid"] == [[1, 1, 0, 0, 0, 1], [0, 1, 1, 1, 0, 0]]
    assert x["obs"] == [[10, 11, 12, 0, 0, 10], [0, 11, 12, 13, 14, 0]]
    assert not (np.any(x["terminated"]) or x["first"][0][2] or x["first"][1][4])


def test_a_broken_game_drops_that_step_of_every_agent_and_is_rebuilt():
    x, faults = roll_out(4, shifts=[(0, 9), (0, 9)], breaks_at=3)
    assert ["the referee left" in text for text in faults] == [True]
    assert x["valid"] == [[1, 1, 0, 1]] * 2
    assert x["first"] == [[1, 0, 0, 1]] * 2


@pytest.mark.parametrize("algo", ["appo", "ppo", "a3c", "dqn", "r2d2", "pqn"])
def test_absent_agents_cost_no_steps(algo):
    extra = {"replay_start": 64, "replay_ratio": 1} if algo in ("dqn", "r2d2") else {}
    summary = asyncrl.run(**QUICK, **extra, algo=algo, env=Shifts, use_rnn=True, train_for_steps=800).summary
    assert summary["updates"] and not summary["restarts"]
    assert summary["steps"] / summary["episodes"] == pytest.approx(2.5, abs=0.06)
    assert summary["score_mean"] == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_a_shared_policy_learns_and_keeps_to_each_agents_mask(algo):
    extra = {"replay_start": 200, "replay_ratio": 4, "train_for_steps": 1500} if algo == "dqn" else {}
    result = asyncrl.run(**QUICK | LEARNS | extra, algo=algo, env=Echo, env_kwargs={"masked": True})
    assert result.summary["restarts"] == 0
    assert asyncrl.evaluate_run(result.run_dir, env=Echo, deterministic=True)["mean"] == 1


@pytest.mark.parametrize(
    "placement",
    [
        {},
        PROCESSES | {"serial_mode": False, "inference": "central"},
        pytest.param(PROCESSES | {"serial_mode": False, "inference": "local"}, marks=pytest.mark.full),
        pytest.param(PROCESSES | {"serial_mode": False, "algo": "ppo"}, marks=pytest.mark.full),
    ],
    ids=["serial", "central", "local", "synchronous"],
)
def test_mapped_policies_with_different_spaces_each_learn_and_are_saved(placement):
    result = asyncrl.run(**QUICK | LEARNS | TWO_POLICIES | placement)
    each = result.summary["policies"]
    assert min(values["steps"] for values in each) >= 3000
    assert result.summary["steps"] == sum(values["steps"] for values in each)
    assert {line["policy"] for line in read_lines(result.run_dir)} == {0, 1}
    for policy, signs in enumerate((3, 5)):
        assert asyncrl.load_policy(result.run_dir, policy=policy).action_space.n == signs
        assert asyncrl.evaluate_run(result.run_dir, env=ECHO, policy=policy, deterministic=True)["mean"] == 1


def test_several_policies_resume_are_evaluated_exported_and_reported(capsys):
    settings = QUICK | TWO_POLICIES | {"experiment": "run", "eval_every_steps": 300, "eval_episodes": 3}
    before = asyncrl.run(**settings, train_for_steps=300).summary["policies"]
    after = asyncrl.run(experiment="run", env=ECHO, train_for_steps=600).summary["policies"]
    for folder, old, new in zip(("train_dir/run", "train_dir/run/policies/1"), before, after, strict=True):
        assert load(folder)["learner"]["optimizer"]["steps"] == new["updates"] > old["updates"] > 0
        assert len(Path(folder, "scores.csv").read_text().splitlines()) >= 3
    assert in_process("report", "train_dir/run") == 0
    assert in_process("evaluate", "train_dir/run", "--env", ECHO, "--policy", 2) == 2
    assert "Choose from 0, 1" in capsys.readouterr().err
    assert in_process("train", "--experiment=run", "--env", ECHO, '--policy_mapping={"*": 0}') == 2
    assert "does not fit the checkpoint" in capsys.readouterr().err


def test_policies_of_a_one_agent_env_share_its_envs_and_differ():
    result = asyncrl.run(**QUICK, env="CartPole-v1", num_policies=2, train_for_steps=320)
    assert [values["steps"] // 32 for values in result.summary["policies"]] == [10, 10]
    first, second = (load(result.run_dir / path)["model"]["action_head.weight"] for path in (".", "policies/1"))
    assert not torch.equal(first, second)


def test_callbacks_keep_the_policies_apart():
    scored = set()

    class Numbering(asyncrl.Callback):
        def on_metrics(self, run, metrics):
            return {"number": metrics["policy"]}

        def on_evaluation(self, run, scores):
            scored.add(scores["policy"])

    settings = {"num_policies": 2, "train_for_steps": 64, "eval_every_steps": 64, "eval_episodes": 1}
    run = asyncrl.run(**QUICK, **settings, env="CartPole-v1", callbacks=[Numbering()]).run_dir
    assert {(line["policy"], line["custom/number"]) for line in read_lines(run)} == {(0, 0), (1, 1)}
    assert scored == {0, 1}


def test_every_ordered_pair_of_policies_meets_equally_often():
    config = make_config(num_policies=4, num_envs=24)
    assert Counter(assign_policies(config, ["a", "b"], 1)) == {(a, b): 2 for a in range(4) for b in range(4) if a != b}
    apart = dataclasses.replace(config, pbt_mix_policies_in_one_env=False)
    assert Counter(assign_policies(apart, ["a", "b"], 1)) == {(a, a): 6 for a in range(4)}
    pool = make_config(costs=EnvCosts(agents=2), self_play="pool", pool_share=0.25, num_envs=16)
    assert Counter(assign_policies(pool, ["a", "b"], 1)) == {(0, 0): 12, (0, 1): 2, (1, 0): 2}


def test_ratings_follow_elo():
    ratings = Ratings()
    ratings.add({("policy 0", "policy 1", 1.0): 1})
    assert [ratings.of_policy(p) for p in (0, 1)] == [{"win_rate": 1, "rating": 1004}, {"win_rate": 0, "rating": 996}]
    for _ in range(300):
        ratings.add({("policy 2", "step 5", 1.0): 3, ("policy 2", "step 5", 0.0): 1})
    assert ratings.contents()["players"]["step 5"] == {"rating": 1000, "wins": 300, "draws": 0, "losses": 900}
    assert ratings.of_policy(2) == {"win_rate": 0.75, "rating": pytest.approx(1000 + 400 * np.log10(3), abs=0.1)}


def test_the_pool_keeps_the_newest_versions_and_rates_them_across_a_resume():
    settings = QUICK | LEARNS | {"env": ECHO, "self_play": "pool", "pool_size": 2, "pool_every_steps": 500}
    before = asyncrl.run(**settings, experiment="run")
    games = read_json("train_dir/run/ratings.json")["players"]["step 0"]
    assert games["losses"] > games["wins"] > 0
    assert before.summary["rating"] > 1000
    asyncrl.run(experiment="run", env=ECHO, train_for_steps=4600)
    assert [int(path.stem[5:]) // 500 for path in sorted(Path("train_dir/run/checkpoints/pool").iterdir())] == [8, 9]
    players = read_json("train_dir/run/ratings.json")["players"]
    assert players["step 0"] == games
    assert max(int(name.split()[1]) for name in players) >= 3500


@pytest.mark.full
@pytest.mark.parametrize("inference", ["local", "central"])
def test_a_pool_run_survives_a_killed_worker_and_stops_cleanly(inference):
    settings = PROCESSES | {"self_play": "pool", "pool_every_steps": 1000, "train_for_steps": "1B"}
    with Training(env=CYCLES, inference=inference, **settings) as training:
        training.wait_for_updates()
        training.worker("rollout 0").kill()
        training.wait_for("Restarting")
        training.wait_for_updates(100)
        summary = training.stop()
    assert summary["restarts"] == 1
    assert 0 < summary["win_rate"] < 1


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"self_play": "pool"}, {"self_play": "current"}], ids=["pool", "current"])
def test_self_play_beats_a_random_opponent_in_nine_games_of_ten(settings):
    run = asyncrl.run(env=CYCLES, serial_mode=True, seed=0, train_for_steps=200_000, **settings).run_dir
    assert asyncrl.evaluate_run(run, env=CYCLES, opponent="random", episodes=1000)["win_rate"] >= 0.9
    assert 0.3 < asyncrl.evaluate_run(run, env=CYCLES, opponent=str(run), episodes=200)["win_rate"] < 0.6
    assert in_process("enjoy", run, "--env", CYCLES, "--opponent=random", "--video=game.gif") == 0


@pytest.mark.full
def test_a_shared_policy_beats_random_play_on_simple_spread():
    env = "mpe2.simple_spread_v4:parallel_env"
    untrained = asyncrl.run(env=env, serial_mode=True, seed=0, learning_rate=0, train_for_steps=1).run_dir
    trained = asyncrl.run(env=env, serial_mode=True, seed=0, train_for_steps=200_000).run_dir
    random, learnt = (asyncrl.evaluate_run(run, env=env, episodes=200) for run in (untrained, trained))
    assert learnt["mean"] - random["mean"] > 5 * np.hypot(learnt["stdev"], random["stdev"]) / 200**0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"signs": [3, 5]}, "policy_mapping": {"*": 0}}, "caller_0 and caller_1 cannot share a policy"),
        ({"policy_mapping": {"caler_0": 0, "*": 1}}, "'caler_0' picks no agent.*caller_0"),
        ({"policy_mapping": {"caller_0": 0}}, r"no policy to \['caller_1'\]"),
        ({"policy_mapping": {"caller_0": 0, "caller_1": 2}}, "leave none out"),
        ({"policy_mapping": ["caller_0"]}, "must map agents"),
        ({"policy_mapping": {"*": 0}, "num_policies": 2}, "Leave out --num_policies"),
        ({"env": "toy_discrete", "self_play": "pool"}, "has one agent"),
        ({"env": "toy_discrete", "num_policies": 5}, "Raise --num_envs to 5"),
        ({"env": "toy_discrete", "eval_every_steps": 10, "eval_opponent": "random"}, "no opponent"),
        ({"self_play": "pool", "num_policies": 2}, "is for one policy"),
        ({"algo": "a3c", "num_policies": 2}, "Use --algo impala"),
        (TWO_POLICIES | {"eval_every_steps": 10, "eval_opponent": "randon"}, "no run at randon"),
        ({"pool_size": 3}, "Add --self_play=pool"),
        ({"pbt_mutation_rate": 1}, "Add --with_pbt"),
        ({"with_pbt": True, "num_policies": 1}, "needs a population"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        asyncrl.run(**QUICK | {"env": Echo} | settings, train_for_steps=1)
    assert not Path("train_dir").exists()


@pytest.mark.full
def test_bench_times_a_multi_agent_env():
    assert in_process("bench", "--env", CYCLES, "--seconds=1", "--eval_every_steps=1K", "--eval_opponent=random") == 0


def test_the_mapping_that_a_refusal_offers_works(capsys):
    line = flags(**QUICK, env=ECHO, env_kwargs={"signs": [3, 5, 3]}, train_for_steps=32)
    assert in_process("train", *line) == 2
    mapping = re.search(r"--policy_mapping '(.*)'", capsys.readouterr().err)[1]
    assert json.loads(mapping) == {"caller_0": 0, "caller_1": 1, "caller_2": 0}
    assert in_process("train", *line, "--policy_mapping", mapping) == 0
