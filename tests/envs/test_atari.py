"""Atari, on the real emulator."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, command, load, read_video
from test_envs import roll_out

import asyncrl
from asyncrl.envs.atari.env import AtariGames
from asyncrl.envs.atari.protocol import AtariProtocol, named_protocol
from asyncrl.envs.atari.scores import RANDOM_AND_HUMAN
from asyncrl.envs.registry import find_env_spec
from asyncrl.evaluation.saved_env import saved_env_spec
from asyncrl.runner.plan import make_plan
from asyncrl.runs.folder import RunFolder

FIRE = 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("atari_pong", AtariProtocol("pong", sticky_actions=0, noop_max=30)),
        ("PongNoFrameskip-v4", AtariProtocol("pong", sticky_actions=0, noop_max=30)),
        ("ALE/Pong-v5", AtariProtocol("pong", sticky_actions=0.25, noop_max=0)),
        ("ale_py:ALE/MsPacman-v5", AtariProtocol("ms_pacman", sticky_actions=0.25, noop_max=0)),
        ("atari_spaceinvaders", AtariProtocol("space_invaders")),
        ("atari_up_n_down_flicker", AtariProtocol("up_n_down", frame_stack=1, flicker=0.5)),
        ("atari_nothing", None),
    ],
)
def test_each_name_has_its_protocol(name, expected):
    assert named_protocol(name) == expected


def test_settings_change_the_protocol_and_are_refused_elsewhere():
    env_spec = find_env_spec(
        "ALE/Pong-v5", {"full_action_space": True}, {"atari_frame_size": 42, "atari_frame_stack": 2}
    )
    with env_spec.make() as env:
        assert (env.observation_space.shape, env.action_space.n) == ((2, 42, 42), 18)
    with pytest.raises(asyncrl.SettingsError, match="does not take 'obs_type'"):
        find_env_spec("ALE/Pong-v5", {"obs_type": "ram"})
    with pytest.raises(asyncrl.SettingsError, match="--atari_flicker: that is for the built-in Atari envs"):
        asyncrl.run(env="CartPole-v1", atari_flicker=0.5)


@pytest.mark.parametrize(
    ("kwargs", "settings", "noops"),
    [
        ({}, {"atari_sticky_actions": 0.0}, 30),
        ({"repeat_action_probability": 0}, {}, 30),
        ({}, {"atari_sticky_actions": 0.0, "atari_noop_max": 0}, 0),
        ({"repeat_action_probability": 0}, {"atari_noop_max": 5}, 5),
        ({}, {"atari_sticky_actions": 0.1}, 0),
    ],
)
def test_without_sticky_actions_games_start_with_noops_unless_a_count_is_given(kwargs, settings, noops):
    assert find_env_spec("ALE/Pong-v5", kwargs, settings).protocol.noop_max == noops


def test_a_run_keeps_its_recorded_noops_until_its_sticky_actions_change():
    def record_of(**given):
        return make_plan({"env": "ALE/Pong-v5", **QUICK, **given}, None).record(RunFolder(Path("run")))

    def noops(record, **changes):
        resumed = make_plan(changes, None, rank_0_record=record)
        return resumed.config.atari_noop_max, saved_env_spec(record, None, changes).protocol.noop_max

    sticky, plain = record_of(), record_of(atari_sticky_actions=0.0)
    assert (sticky["atari_noop_max"], plain["atari_noop_max"]) == (0, 30)
    assert noops(sticky, atari_sticky_actions=0.0) == (30, 30)
    assert noops(plain | {"atari_noop_max": 0}, atari_sticky_actions=0.0) == (0, 0)


def test_a_lost_life_ends_the_training_episode_but_the_score_is_the_raw_total_of_the_game():
    protocol = {"atari_noop_max": 0}
    x, _ = roll_out("atari_space_invaders", 1000, action=lambda timestep: FIRE, settings=protocol)
    rewards = []
    with asyncrl.make_env("atari_space_invaders", **protocol) as env:
        env.reset(seed=0)
        while not (step := env.step(FIRE))[2]:
            rewards.append(step[1])
    rewards.append(step[1])
    end = len(rewards) - 1
    assert np.flatnonzero(x["episode_length"])[0] == end
    assert x["episode_score"][end, 0] == sum(rewards) > 4 * x["episode_return"][end, 0] > 0
    assert x["reward"][: end + 1, 0].tolist() == np.sign(rewards).tolist()
    lives = np.flatnonzero(x["terminated"][: end + 1])
    assert len(lives) == 3 and lives[-1] == end
    assert np.flatnonzero(x["first"][: end + 3]).tolist() == [0, lives[0] + 1, lives[1] + 1, end + 2]
    assert np.flatnonzero(~x["valid"][: end + 3]).tolist() == [end + 1]

    settings = protocol | {"atari_episodic_life": False, "atari_clip_rewards": False}
    x, _ = roll_out("atari_space_invaders", end + 1, action=lambda timestep: FIRE, settings=settings)
    assert (x["terminated"].sum(), x["reward"][:, 0].tolist()) == (1, rewards)


def test_the_frame_cap_is_a_truncation_with_a_final_frame():
    x, _ = roll_out("atari_breakout", 8, action=lambda timestep: 0, settings={"atari_max_frames": 20})
    assert x["valid"][:, 0].tolist() == [1] * 5 + [0] + [1] * 2
    assert not x["terminated"].any() and x["obs"][5].any()


@pytest.mark.parametrize(
    ("changes", "varies"), [({}, False), ({"noop_max": 30}, True), ({"sticky_actions": 0.25}, True)]
)
def test_only_noops_and_sticky_actions_make_games_differ_and_a_seed_repeats_them(changes, varies):
    games = AtariGames(AtariProtocol("pong", **{"noop_max": 0} | changes), 4)

    def play():
        games.reset(seed=1)
        return np.stack([games.step(np.full(4, 2 + t % 2))[0] for t in range(30)], axis=1)

    first = play()
    assert (len({game.tobytes() for game in first}) > 1) == varies
    np.testing.assert_array_equal(first, play())


def test_a_flickered_frame_is_blank_all_the_way_down_the_stack():
    x, _ = roll_out("atari_pong", 200, settings={"atari_flicker": 0.5})
    blank = ~x["obs"][:, 0].any(axis=(2, 3))
    assert 0.35 < blank[:, -1].mean() < 0.65
    np.testing.assert_array_equal(blank[1:, :-1], blank[:-1, 1:])


def test_an_action_out_of_range_is_an_error_and_no_hang():
    with asyncrl.make_env("atari_pong") as env, pytest.raises(ValueError, match="actions 0 to 5"):
        env.reset()
        env.step(6)


@pytest.mark.full
def test_a_run_records_its_protocol_and_plays_by_it():
    settings = QUICK | {"serial_mode": False, "num_workers": 2, "atari_max_frames": 200, "atari_frame_size": 42}
    result = asyncrl.run(**settings, env="atari_pong", train_for_steps=400)
    summary, protocol = result.summary, AtariProtocol("pong", frame_size=42, max_frames=200).describe()
    assert summary["protocol"] == protocol and summary["frames"] == 4 * summary["steps"]
    assert summary["human_normalized_score"] == pytest.approx((summary["score_mean"] + 20.7) / 35.3)
    assert load(result.run_dir)["config"]["atari_noop_max"] == 30

    scores = json.loads(command("evaluate", result.run_dir, "--episodes=2", "--json", "--env=ALE/Pong-v5").stdout)
    assert scores["protocol"] == protocol | {"sticky_actions": 0.25, "noop_max": 0}
    assert (scores["capped"], scores["frames"]) == (2, 400)
    assert command("enjoy", result.run_dir, "--video=pong.mp4").returncode == 0
    frames, size = read_video("pong.mp4")
    assert (len(frames), size) == (51, (320, 420))
    assert np.ptp(frames[-1].mean(axis=(0, 1))) > 30  # in colour


@pytest.mark.full
def test_all_57_games_start_and_step():
    assert len(RANDOM_AND_HUMAN) == 57
    for game in RANDOM_AND_HUMAN:
        x, faults = roll_out(f"atari_{game}", 20)
        assert not faults and x["valid"].all() and x["obs"].any(), game
