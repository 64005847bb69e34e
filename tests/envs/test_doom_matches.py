"""Deathmatches, on real engines. Those that listen on a port run in a network namespace of their own."""

import subprocess
import sys
from contextlib import closing

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from helpers import QUICK, Training, in_process, on_loopback_alone, read_json

import asyncrl
from asyncrl.envs.doom.match import DoomPlayers
from asyncrl.envs.doom.shaping import MATCH_VARIABLES, PlayerState, match_shaping


def variables(**values):
    return np.array([({"HEALTH": 100} | values).get(name, 0) for name in MATCH_VARIABLES], float)


def test_shaping_rewards_changes_and_not_a_respawn():
    player, shaping = PlayerState(variables()), match_shaping(duel=False)
    fought = {"FRAGCOUNT": 1, "DAMAGECOUNT": 50}
    assert player.reward(variables(**fought, HEALTH=80, AMMO3=10), shaping) == pytest.approx(1 + 0.15 - 0.06 + 0.01)
    dead = variables(**fought, DEATHCOUNT=1, HEALTH=-20, DEAD=1, AMMO3=10)
    assert player.reward(dead, shaping) == pytest.approx(-0.75 - 0.24)
    assert player.reward(variables(**fought, DEATHCOUNT=1, AMMO2=50), shaping) == 0
    assert player.frags == 1


@pytest.mark.parametrize(("name", "players"), [("doom_deathmatch_bots", 8), ("doom_duel_bots", 2)])
def test_a_match_has_its_bots_ends_by_its_clock_and_opens_no_socket(name, players):
    with closing(asyncrl.make_env(name, minutes=0.1)) as env:
        for _ in range(2):
            env.reset(seed=0)
            steps = [env.step(env.action_space.sample()) for _ in range(105)]
            assert [step[3] for step in steps] == [False] * 104 + [True]
            assert env.observation_space.contains(steps[-1][0])
            assert steps[-1][0]["measurements"][6] * 5 == pytest.approx(players)
        assert not [c for engine in psutil.Process().children(recursive=True) for c in engine.net_connections()]


def test_a_seed_repeats_a_match():
    def play(seed):
        env.reset(seed=seed)
        env.action_space.seed(0)
        return [env.step(env.action_space.sample())[0]["screen"].tobytes() for _ in range(200)]

    with closing(asyncrl.make_env("doom_deathmatch_bots")) as env:
        assert play(1) == play(1) != play(2)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"wad": "none.wad"}, "there is no file"),
        ({"wad": __file__}, "not a WAD"),
        ({"map": "map09"}, "Choose from .'map01'"),
        ({"bots": 99}, "0 to 15 bots"),
        ({"minutes": "long"}, "a number above 0"),
    ],
)
def test_a_bad_arena_is_refused(kwargs, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        asyncrl.run(**QUICK, env="doom_deathmatch_bots", env_kwargs=kwargs)


def test_the_engine_that_draws_a_match_plays_the_same_game():
    with closing(DoomPlayers("doom_deathmatch_bots", minutes=0.2, render_mode="rgb_array")) as match:
        random = np.random.default_rng(0)
        for seed in (0, None, 1):
            match.reset(seed)
            while match.agents:
                match.step({agent: random.integers(match.action_space(agent).nvec) for agent in match.agents})
                played, rendered = (engines.games[0].get_state().game_variables.tolist() for engines in match._running)
                assert played == rendered


@pytest.mark.full
def test_the_players_of_a_recorded_duel_see_nearly_what_they_see_in_training():
    program = """
import asyncrl.envs.doom.match as m, numpy as np
seen = []
for mode in (None, "rgb_array"):
    match = m.DoomPlayers("doom_duel", render_mode=mode)
    seen.append([obs["screen"] for obs in match.reset(0)[0].values()])
    match.close()
np.save("seen", seen)
"""
    subprocess.run([*on_loopback_alone(), sys.executable, "-c", program], check=True, timeout=200)
    plain, recorded = np.load("seen.npy").astype(float)
    assert np.abs(plain - recorded).mean() < 0.5 * np.abs(plain[0] - plain[1]).mean()


@pytest.mark.full
def test_two_policies_duel_in_processes_and_a_match_is_recorded():
    settings = {"num_envs": 2, "num_workers": 2, "num_policies": 2, "batch_size": 64, "train_for_steps": 256}
    with Training(on_loopback_alone(), env="doom_duel", env_kwargs={"minutes": 0.05}, **settings) as training:
        assert training.finish() == 0, training.output
    players = read_json(training.run_dir / "ratings.json")["players"]
    assert sum(players["policy 1"][count] for count in ("wins", "draws", "losses")) >= 4
    enjoy = ["-m", "asyncrl.enjoy", training.run_dir, "--video=match.mp4", "--episodes=1", "--opponent=random"]
    subprocess.run([*on_loopback_alone(), sys.executable, *enjoy], check=True, timeout=200)
    assert imageio_ffmpeg.count_frames_and_secs("match.mp4")[1] == pytest.approx(3, abs=0.2)


@pytest.mark.full
@pytest.mark.parametrize("player", ["player_0", "player_1"])
def test_a_duel_whose_engine_is_killed_is_rebuilt(player):
    settings = {"num_envs": 1, "batch_size": 64, "experiment_summaries_interval": 0.2, "stall_timeout_sec": 20}
    with Training(on_loopback_alone(), env="doom_duel", **settings) as training:
        training.wait_for_updates(2)
        [engine] = [child for child in training.worker("rollout 0").children() if player in child.cmdline()]
        training.kill_between_calls(engine)
        training.wait_for("ing ", where="output", count=training.output.count("ing ") + 1)
        training.wait_for_updates(30)
        assert training.stop()["restarts"] == 1
        assert "Restarting rollout" not in training.output


@pytest.mark.full
def test_a_match_on_a_map_that_the_user_names_trains_and_is_recorded():
    arena = {"wad": "cig.wad", "map": "map02", "bots": 2, "minutes": 0.05}
    run = asyncrl.run(**QUICK | {"num_envs": 1}, env="doom_deathmatch_bots", env_kwargs=arena, train_for_steps=64)
    assert in_process("enjoy", run.run_dir, "--video=match.mp4", "--episodes=1") == 0
    assert imageio_ffmpeg.count_frames_and_secs("match.mp4")[1] == pytest.approx(3, abs=0.2)
