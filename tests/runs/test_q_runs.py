"""Whole runs of the Q learners: their settings, the replay ratio, and resuming with the replay."""

import json
import re
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import (
    Q_ALGORITHMS,
    QUICK,
    REPLAY_ALGORITHMS,
    USER_ENVS,
    Training,
    command,
    flags,
    load,
    make_config,
    plan_run,
    read_json,
    wait_until,
)
from user_envs import Counter, Nested

import asyncrl
from asyncrl.learners.learner import Learner
from asyncrl.system import machine
from asyncrl.workers.learner.worker import LearnerWorker

RUN = Path("train_dir/run")
TINY = QUICK | {"algo": "dqn", "env": "CartPole-v1", "replay_ratio": 1, "replay_start": 200, "experiment": "run"}


def train(**settings):
    return asyncrl.run(**TINY | {"train_for_steps": 600} | settings).summary


def resume(steps, **settings):
    return asyncrl.run(experiment="run", train_for_steps=steps, **settings).summary


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(({"algo": algo, "distributional": "c51"}, "expected values") for algo in ("al", "pal", "dpp", "pqn")),
        ({"algo": "dpp", "double_q": True}, "soft maximum"),
        ({"algo": "residual_dqn", "double_q": True}, "no target network"),
        ({"algo": "rainbow", "actor_priorities": True}, "Leave out --actor_priorities"),
        ({"algo": "rainbow", "v_min": 5, "v_max": 5}, "must be below"),
        ({"algo": "appo", "prioritized": True, "replay_ratio": 2}, "no use for --replay_ratio and --prioritized"),
        ({"algo": "pqn", "n_step": 3}, "only replay algorithms"),
        ({"algo": "pqn", "async_rl": True}, "use --algo dqn"),
        ({"algo": "dqn", "ppo_clip_ratio": 0.1}, "Use --algo appo or ppo"),
        ({"algo": "dqn", "num_epochs": 2}, "Set --replay_ratio"),
        ({"algo": "r2d2", "sequence_length": 8, "sequence_overlap": 8}, "must be less than"),
        ({"algo": "r2d2", "preset": "reference", "batch_size": 64}, "For 64 sequences, give 5120"),
        ({"algo": "r2d2", "sequence_length": 20, "sequence_overlap": 5, "rollout": 8}, "Give --rollout=15"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(given, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(**given)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (16, 8, 8)),
        ({"rollout": 5}, (20, 10, 5)),
        ({"rollout": 64}, (128, 64, 64)),
        ({"sequence_length": 9}, (9, 4, 5)),
        ({"sequence_length": 40, "rollout": 16}, (40, 24, 16)),
        ({"sequence_overlap": 40}, (80, 40, 8)),
        ({"sequence_overlap": 0}, (16, 0, 8)),
        ({"algo": "drqn", "rollout": 10}, (10, 0, 10)),
        ({"algo": "dqn", "rollout": 10}, (1, 0, 10)),
    ],
    ids=str,
)
def test_the_other_sizes_of_a_sequence_follow_those_that_are_given(given, sizes):
    c = make_config(**{"algo": "r2d2"} | given)
    assert (c.sequence_length, c.sequence_overlap, c.rollout) == sizes
    assert c.batch_size % c.sequence_length == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"algo": "apex", "epsilon_final": 0.1}, {"epsilon_ladder": False}),
        ({"algo": "apex", "priority_beta": 1}, {"priority_beta_final": None}),
        ({"algo": "rainbow", "epsilon_final": 0.02}, {"epsilon_start": 0.02}),
        ({"algo": "dqn", "train_for_frames": 40_000}, {"replay_start": 1000, "epsilon_decay_steps": 2500}),
    ],
    ids=str,
)
def test_a_setting_that_is_given_takes_effect(given, expected):
    assert vars(make_config("atari", **given)).items() >= expected.items()


def test_a_longer_limit_lengthens_the_schedules_that_followed_the_short_one(capsys):
    assert train(replay_start=1000, train_for_steps=100)["updates"] == 0
    assert "No update was made" in capsys.readouterr().out
    resume(400)
    assert read_json(RUN / "config.json")["epsilon_decay_steps"] == 100


def test_each_of_rainbows_six_parts_switches_off_alone():
    off = {"double_q": False, "dueling": False, "n_step": 1, "prioritized": False, "noisy": False}
    off["distributional"] = None
    whole = make_config(algo="rainbow")
    for component, value in off.items():
        c = make_config(algo="rainbow", **{component: value or False})
        assert [name for name in off if getattr(c, name) != getattr(whole, name)] == [component]
        assert (c.epsilon_start, c.epsilon_final) == ((1, 0.01) if component == "noisy" else (0, 0))


def test_a_runs_config_with_another_algo_gives_that_algorithm():
    run = asyncrl.run(**QUICK, env="CartPole-v1", train_for_steps=32).run_dir
    for algo, expected in (
        ("dqn", (False, 1, 1)),
        ("rainbow", (True, 3, 0)),
        ("pqn", (False, 1, 1)),
        ("ppo", (False, 1, 1)),
    ):
        run = asyncrl.run(run / "config.json", algo=algo).run_dir
        config = read_json(run / "config.json")
        assert (config["noisy"], config["n_step"], config["epsilon_start"], config["num_envs"]) == (*expected, 4)


class ManyHeads(Counter):
    action_space = gymnasium.spaces.MultiBinary(11)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Pendulum-v1"}, "cannot take the continuous actions.*--algo appo"),
        ({"env": Nested, "algo": "pqn", "replay_ratio": "auto", "replay_start": "auto"}, "continuous actions"),
        ({"env": ManyHeads}, "has 2,048, and the most is 1,024"),
        ({"replay_capacity": 20}, "Give at least 44"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        train(**settings)
    assert not Path("train_dir").exists()


def test_a_replay_that_does_not_fit_is_refused_with_the_size_that_would(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2**30)
    with pytest.raises(asyncrl.SettingsError, match=r"needs 7\.1 GB of memory") as refusal:
        train(env="atari_pong", replay_capacity="1M")
    fitting = int(re.search(r"--replay_capacity=(\d+) would fit", str(refusal.value))[1])
    assert fitting > 120_000
    assert train(env="atari_pong", replay_capacity=fitting, train_for_steps=32)["steps"] == 32


def test_a_replay_that_the_disk_cannot_hold_is_refused_unless_saving_is_off(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2_000_000))
    with pytest.raises(asyncrl.SettingsError, match="--save_replay_every_sec=0"):
        train(replay_capacity=100_000, train_for_steps=10**6)
    train(save_replay_every_sec=0)
    assert not (RUN / "replay").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 256, "rollout": 32, "replay_ratio": 0.5, "batch_size": 128},
        {"algo": "r2d2", "num_envs": 64, "replay_ratio": 1.5, "batch_size": 512, "rnn_size": 8},
    ],
    ids=["wide slots", "sequences"],
)
def test_the_replay_ratio_holds_over_every_window(settings, monkeypatch):
    seen, step = [], LearnerWorker.step

    def watched(self, timeout):
        step(self, timeout)
        self._read_updates()
        seen.append([self.progress.steps, self.progress.trained_steps])

    monkeypatch.setattr(LearnerWorker, "step", watched)
    train(**settings, env="toy_time_limit", replay_start=20_000, train_for_steps=50_000)
    steps, trained = np.array(seen).T
    assert not trained[steps <= 20_000].any()
    starts = np.flatnonzero((steps > 20_000) & (steps + 20_000 <= steps[-1]))
    assert len(starts) > 20
    for side in ("left", "right"):
        ends = steps.searchsorted(steps[steps.searchsorted(steps[starts] + 20_000)], side) - (side == "right")
        ratios = (trained[ends] - trained[starts]) / (steps[ends] - steps[starts])
        assert ratios == pytest.approx(settings["replay_ratio"], rel=0.05)


@pytest.mark.parametrize("inference", ["local", pytest.param("central", marks=pytest.mark.full)])
def test_in_processes_a_fast_env_waits_for_the_learner_and_use_is_reported(inference):
    settings = {"serial_mode": False, "inference": inference, "num_workers": 2, "replay_capacity": 512}
    summary = train(**settings, algo="apex", env="toy_discrete", replay_ratio=4, train_for_steps=2500)
    assert summary["trained_steps"] == pytest.approx(4 * (summary["steps"] - 200), abs=32)
    histogram = {name: count for name, count in summary.items() if name.startswith("replay_uses/")}
    assert sum(histogram.values()) == pytest.approx(summary["steps"] - summary["replay_size"], abs=12)
    assert summary["replay_never_sampled"] == histogram["replay_uses/0"] / sum(histogram.values())
    assert 0 < summary["replay_age_mean"] < 2500


def test_the_prefetch_thread_changes_nothing_in_a_synchronous_run():
    settings = {"algo": "rainbow", "env": "toy_image", "async_rl": False, "num_workers": 2, "learner_threads": 1}
    for serial in (True, False):
        train(**settings, serial_mode=serial, experiment=str(serial))
    torch.testing.assert_close(load("train_dir/True")["model"], load("train_dir/False")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("algo", REPLAY_ALGORITHMS)
def test_every_algorithm_runs_with_a_core_n_steps_priorities_and_nested_observations(algo):
    class Discrete(Nested):
        action_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[1, -1])

    class Continuous(Nested):
        action_space = gymnasium.spaces.Dict(a=gymnasium.spaces.Box(1, 3, (2, 2)), b=gymnasium.spaces.Box(-1, 0, ()))

    env = Discrete if algo in Q_ALGORITHMS else Continuous
    components = {"use_rnn": True, "n_step": 3, "prioritized": True, "rnn_size": 8, "replay_capacity": 200}
    summary = train(algo=algo, env=env, **components, replay_start=0, train_for_steps=150)
    assert (summary["score_mean"], summary["restarts"], summary["skipped_updates"]) == (5, 0, 0)
    assert summary["updates"] > 1


def test_r2d2_runs_on_doom_battles_joint_actions_and_its_twin_prints_both_counts(capsys):
    settings = {"algo": "r2d2", "env": "doom_battle", "num_envs": 2, "replay_capacity": 1000, "replay_start": 0}
    recurrent = train(**settings, train_for_steps=160)
    assert recurrent["updates"] > 2 and load(RUN)["model"]["advantage.1.bias"].shape == (396,)
    twin = train(**settings, use_rnn=False, match_rnn_parameters=True, train_for_steps=16, experiment="twin")
    counts = f"has {twin['parameters']:,} parameters, and the recurrent one has {recurrent['parameters']:,}."
    assert counts in capsys.readouterr().out


def test_a_resume_restores_the_replay_and_goes_on_at_the_ratio(capsys):
    before = train(algo="r2d2", epsilon_ladder=False, epsilon_decay_steps=2000)
    after = resume(700)
    assert f"Restored the replay, with {before['replay_size']:,} steps" in capsys.readouterr().out
    assert after["replay_size"] == after["steps"]
    assert after["trained_steps"] - before["trained_steps"] == pytest.approx(after["steps"] - before["steps"], abs=17)
    assert after["epsilon"] == pytest.approx(1 - 0.99 * after["steps"] / 2000)


@pytest.mark.parametrize("why", ["is missing", "is damaged", "does not fit"])
def test_without_a_usable_replay_a_resume_says_so_and_refills_before_updating(why, capsys):
    before = train()
    if why == "is missing":
        shutil.rmtree(RUN / "replay")
    elif why == "is damaged":
        next((RUN / "replay").glob("*.zst")).write_bytes(b"spoilt")
    after = resume(before["steps"] + 100, reward_scale=2 if why == "does not fit" else 1)
    assert re.search(f"The saved replay {why}.* Refilling it with 200 steps", capsys.readouterr().out)
    assert (after["updates"], after["replay_size"]) == (before["updates"], after["steps"] - before["steps"])
    last = resume(before["steps"] + 400)
    assert "Restored the replay" in capsys.readouterr().out
    assert last["trained_steps"] - after["trained_steps"] == pytest.approx(
        last["steps"] - before["steps"] - 200, abs=17
    )


def test_a_replay_that_cannot_be_saved_costs_neither_the_weights_nor_the_run(capsys):
    train()
    shutil.rmtree(RUN / "replay")
    (RUN / "replay").touch()
    assert resume(1000)["steps"] == load(RUN)["progress"]["steps"] >= 1000
    assert "Cannot save the replay" in capsys.readouterr().out


def test_a_replay_from_a_later_release_is_refused_and_overwrite_deletes_it():
    train()
    np.savez(RUN / "replay/index.npz", header=json.dumps({"format_version": 99}))
    with pytest.raises(asyncrl.SettingsError, match="Upgrade asyncrl"):
        resume(1000)
    train(restart_behavior="overwrite", save_replay_every_sec=0)
    assert not (RUN / "replay").exists()


def test_a_killed_run_resumes_with_the_replay_from_its_timer():
    settings = {"algo": "rainbow", "env": "toy_image", "replay_start": 100, "replay_ratio": 1, "replay_capacity": 300}
    with Training(**settings, learner_threads=1, save_replay_every_sec=0.05, train_for_steps="1B") as training:
        training.wait_for("First update")
        wait_until(lambda: any(int(path.stem[8:]) > 20 for path in RUN.glob("replay/*.zst")))
        training.workers()[0].send_signal(signal.SIGKILL)
        assert training.finish() == 1
    resumed = command("train", *flags(experiment="run", train_for_steps=load(RUN)["progress"]["steps"] + 1))
    assert "Restored the replay, with 384 steps" in resumed.stdout, resumed.stdout + resumed.stderr


class CutOffWithAMask(Counter):
    """Action 1 is never legal."""

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"action_mask": np.array([1, 0])}

    def step(self, action):
        obs, reward, ended, *_ = super().step(action)
        return obs, reward, False, ended, {"action_mask": np.array([1, 0])}


@pytest.mark.parametrize("vector", [False, True])
def test_a_time_limit_bootstraps_from_legal_actions_only(vector, monkeypatch):
    masks, add = [], Learner.add
    monkeypatch.setattr(Learner, "add", lambda self, x: masks.append(x["action_mask"].copy()) or add(self, x))
    env = (lambda: gymnasium.vector.SyncVectorEnv([CutOffWithAMask] * 2)) if vector else CutOffWithAMask
    assert train(env=env, train_for_steps=50)["episodes"] > 10
    assert (np.concatenate(masks) == [True, False]).all()


def test_evaluation_and_bench_work_for_a_q_learner():
    summary = train(env=f"{USER_ENVS}:Masked", algo="iqn", eval_every_steps=300, eval_epsilon=0.5)
    assert summary["eval_score_mean"] == 3
    assert read_json(RUN / "config.json")["eval_epsilon"] == 0.5
    timed = command("bench", *flags(algo="dqn", env="toy_discrete", seconds=0.5, serial_mode=True), "--json")
    timings = json.loads(timed.stdout)
    assert min(timings["train_fps"], timings["sample_fps"], timings["microseconds_per_step"]["learner"]) > 0
